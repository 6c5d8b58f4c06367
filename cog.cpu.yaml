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

predict: predict.py:Predictor
