# The GPU image. On a host without a GPU it serves on the CPU. See docs/deploy.md.
build:
  gpu: true
  cuda: "12.8"
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  system_packages:
    # For the C kernels and Triton's launchers.
    - build-essential
  run:
    # Cog drops coglet from the requirements, and would install its newest release.
    - uv pip install --system --break-system-packages coglet==0.23.1
    # Cog's base images may have Python only as python3.
    - command -v python || ln -s /usr/bin/python3 /usr/local/bin/python
    # Base images and uv leave out bytecode, which every container would compile again.
    - python -m compileall -qq -j 0 "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" || true
    # `cog predict` mounts the checkout, so caches there outlast the container. The last line has
    # the server repeat cancels that come too early for its worker. See docs/cog.md.
    - >-
      printf '%s\n' /src/src
      'import os; os.path.ismount("/src") and os.environ.setdefault("XDG_CACHE_HOME", "/src/.cache")'
      'import sys; "cog.server.http" in sys.orig_argv and __import__("tokenmill.entrypoints.cog.image")'
      > "$(python -c 'import site; print(site.getsitepackages()[0])')/tokenmill.pth"

run: predict.py:Predictor

# Settings go here, as in docs/operations.md. Never a token: anyone with the image can read these.
environment:
  # - TOKENMILL_QUANTIZE=int8

  # In a base image whose Python is from uv, Cog's install steps would fail without these (PEP 668).
  - PIP_BREAK_SYSTEM_PACKAGES=1
  - UV_BREAK_SYSTEM_PACKAGES=1
