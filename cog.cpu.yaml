# The slim CPU image: `cog build -f cog.cpu.yaml --use-cog-base-image=false`. See docs/deploy.md.
build:
  gpu: false
  python_version: "3.12"
  python_requirements: requirements.txt
  sdk_version: "0.23.1"
  system_packages:
    - build-essential
  run:
    - uv pip install --system --break-system-packages coglet==0.23.1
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
