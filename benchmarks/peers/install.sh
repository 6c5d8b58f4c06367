#!/usr/bin/env bash
# Installs OpenVINO GenAI and llama.cpp into an environment of their own, apart from the product.
# A peer that does not install is left out, and the benchmark then names it as missing.
set -uo pipefail
cd "$(dirname "$0")/../.."
peers=.venv-peers

[ -d "$peers" ] || "${PYTHON:-python3}" -m venv "$peers"
pip="$peers/bin/pip"

"$pip" install --quiet numpy openvino-genai==2026.4.1.0 nncf || echo "OpenVINO GenAI did not install."

# benchmarks/embeddings.py adds this environment to the product's, whose torch these then use.
"$pip" install --quiet onnxruntime==1.32.0 onnx==1.24.0 scikit-learn==1.9.1 &&
    "$pip" install --quiet --no-deps sentence-transformers==6.3.0 || echo "The embedders did not install."

# The source distribution holds llama.cpp and its converter. Prebuilt copies are not tuned for the
# machine and run much slower, so they would be no fair peer.
install_llama_cpp() {
    "$pip" install --quiet scikit-build-core &&
        "$pip" download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python \
            --dest "$peers" llama-cpp-python==0.3.38 &&
        mkdir -p "$peers/source" &&
        tar --extract --strip-components=1 --directory "$peers/source" --file "$peers"/llama_cpp_python-*.tar.gz &&
        # The bindings never load the library of llama.cpp's own commands, which is half the build.
        sed -i 's/set(LLAMA_BUILD_COMMON ON/set(LLAMA_BUILD_COMMON OFF/' "$peers/source/CMakeLists.txt" &&
        CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" "$pip" install --quiet "$peers/source"
}
"$peers/bin/python" -c "import llama_cpp" 2>/dev/null || install_llama_cpp || echo "llama.cpp did not build."
