# The GPU image. On a host without a GPU it serves on the CPU. See docs/deploy.md.
build:
  gpu: true
  cuda: "12.8"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  system_packages:
    # The CPU kernels and Triton's launchers are compiled at set-up.
    - build-essential
  run:
    # Cog drops coglet from the requirements, and would install its newest release.
    - uv pip install --system --break-system-packages coglet==0.23.1

predict: predict.py:Predictor

# Settings go here, as in docs/operations.md. Never a token: anyone with the image can read these.
# environment:
#   - TOKENMILL_QUANTIZE=int8
