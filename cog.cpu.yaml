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
    # Has the server repeat cancels that come too early for its worker. See docs/cog.md.
    - >-
      printf '%s\n' /src/src
      'import sys; "cog.server.http" in sys.orig_argv and __import__("tokenmill.entrypoints.cog.image")'
      > "$(python -c 'import site; print(site.getsitepackages()[0])')/tokenmill.pth"

run: predict.py:Predictor
