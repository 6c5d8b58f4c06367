PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
INSTALLED := .venv/installed
IMAGE_PYTHON ?= python3.12
IMAGE_VENV ?= .venv-image
COG ?= cog
# Two test processes share the cores, so torch's threads must not spin while they wait.
PYTEST_ENV := OMP_WAIT_POLICY=PASSIVE
PYTEST := pytest --numprocesses=2 --dist=loadgroup

# Through the environment, so that quotes and dollars in a prompt stay as typed.
export RUN_PROMPT := $(value PROMPT)
unexport PROMPT

.PHONY: run install test test-slow test-image lint test-cuda soak peers bench push

run: $(INSTALLED)
	@$(BIN)/tokenmill predict -i "prompt=$$RUN_PROMPT"

install: $(INSTALLED)

test: lint
	$(PYTEST_ENV) $(BIN)/$(PYTEST) $(ARGS)

test-image: $(IMAGE_VENV)/installed
	$(PYTEST_ENV) $(IMAGE_VENV)/bin/$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-slow: $(INSTALLED)
	SLOW=1 $(PYTEST_ENV) $(BIN)/$(PYTEST) --timeout=1800 $(ARGS)

test-cuda: $(INSTALLED)
	SLOW=1 $(BIN)/pytest tests/backends/cuda --timeout=3600 $(ARGS)

soak: $(INSTALLED)
	SOAK=1 $(BIN)/pytest tests/soak --capture=no --timeout=900 $(ARGS)

peers:
	PYTHON=$(PYTHON) benchmarks/peers/install.sh

bench: $(INSTALLED) peers
	$(BIN)/python -m benchmarks $(ARGS)

# `--separate-weights` takes any large file for a weight, even one that .dockerignore keeps from
# Docker, and then fails. So Cog gets a folder with nothing else, made of hard links.
push:
	$(if $(IMAGE),,$(error Name the image: make push IMAGE=r8.im/OWNER/NAME))
	rm -rf .cog/push
	mkdir -p .cog/push/src
	cp -Rl .dockerignore LICENSE cog.yaml cog.cpu.yaml predict.py requirements.txt weights .cog/push
	cp -Rl src/tokenmill .cog/push/src
	trap 'rm -rf "$(CURDIR)/.cog/push"' EXIT; cd .cog/push && \
		$(COG) push $(IMAGE) --separate-weights --use-cog-base-image=false $(ARGS)

# The images' pins hold here too, but for torch.
$(INSTALLED): pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	grep -v '^torch==' requirements.txt > .venv/constraints.txt
	$(BIN)/pip install --quiet --constraint .venv/constraints.txt --requirement requirements-dev.txt --editable .
	touch $@

# The images' Python and every one of their pins. Their torch brings its own Triton.
$(IMAGE_VENV)/installed: pyproject.toml requirements.txt requirements-dev.txt
	$(IMAGE_PYTHON) -m venv $(IMAGE_VENV)
	grep -Ev '^(torch|triton)==' requirements-dev.txt > $(IMAGE_VENV)/tools.txt
	$(IMAGE_VENV)/bin/pip install --quiet --requirement requirements.txt --requirement $(IMAGE_VENV)/tools.txt --editable .
	touch $@
