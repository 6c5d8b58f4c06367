PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
INSTALLED := .venv/installed

# Through the environment, so that quotes and dollars in a prompt stay as typed.
export RUN_PROMPT := $(value PROMPT)
unexport PROMPT

.PHONY: run install test lint test-cuda soak peers bench

run: $(INSTALLED)
	@$(BIN)/tokenmill predict -i "prompt=$$RUN_PROMPT"

install: $(INSTALLED)

# Two test processes share the cores, so torch's threads must not spin while they wait.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=2 --dist=loadgroup $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-cuda: $(INSTALLED)
	$(BIN)/pytest tests/backends/cuda $(ARGS)

soak: $(INSTALLED)
	SOAK=1 $(BIN)/pytest tests/soak --capture=no --timeout=900 $(ARGS)

peers:
	PYTHON=$(PYTHON) benchmarks/peers/install.sh

bench: $(INSTALLED) peers
	$(BIN)/python -m benchmarks $(ARGS)

# The images' pins hold here too, but for torch.
$(INSTALLED): pyproject.toml requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	grep -v '^torch==' requirements.txt > .venv/constraints.txt
	$(BIN)/pip install --quiet --constraint .venv/constraints.txt --requirement requirements-dev.txt --editable .
	touch $@
