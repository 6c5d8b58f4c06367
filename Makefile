PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
INSTALLED := .venv/installed
IMAGE_PYTHON ?= python3.12
IMAGE_VENV ?= .venv-image
BARE_VENV ?= .venv-bare
CLIENTS ?= .venv-clients
COG ?= cog
STAGE := .cog/push
CONFIG = $(lastword cog.yaml $(filter %.yaml,$(ARGS)))
# Replicate has Cog's own base image at hand, with torch in it. Elsewhere plain Python is smallest.
ON_COGS_BASE = $(and $(filter r8.im/%,$(IMAGE)),$(filter cog.yaml,$(CONFIG)))
# `cog exec` takes only one of the two flags for the base. With no registry, it finds none of Cog's.
NO_COGS_BASE := COG_REGISTRY_HOST=NONE
# Two test processes share the cores, so torch's threads must not spin while they wait.
PYTEST_ENV := OMP_WAIT_POLICY=PASSIVE
PYTEST := pytest --numprocesses=2 --dist=loadgroup

# Through the environment, so that quotes and dollars in a prompt stay as typed.
export RUN_PROMPT := $(value PROMPT)
unexport PROMPT

.PHONY: run install test test-sanitized test-slow test-cog test-clients test-image test-bare lint test-cuda test-families soak peers bench push

run: $(INSTALLED)
	@$(BIN)/tokenmill predict -i "prompt=$$RUN_PROMPT"

install: $(INSTALLED)

test: lint
	$(PYTEST_ENV) $(BIN)/$(PYTEST) $(ARGS)
	$(if $(ARGS),,BEST_PATH=1 $(MAKE) test-sanitized)

test-sanitized: $(INSTALLED)
	CC="gcc -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" $(PYTEST_ENV) \
		$(BIN)/pytest tests/backends/cpu tests/backends/test_sampling.py --capture=no \
		--ignore=tests/backends/cpu/test_build.py --ignore=tests/backends/cpu/test_paths.py -k "not transformers"

test-cog: $(INSTALLED)
	TEST_COG=1 $(BIN)/pytest tests/image --capture=no --timeout=3600 $(ARGS)

test-clients: $(INSTALLED) $(CLIENTS)/installed
	TEST_CLIENTS=$(CLIENTS) $(BIN)/pytest tests/clients --capture=no $(ARGS)

test-image: $(IMAGE_VENV)/installed
	$(PYTEST_ENV) $(IMAGE_VENV)/bin/$(PYTEST) $(ARGS)

test-bare: $(BARE_VENV)/installed
	TEST_BARE=1 PYTHONPATH=src $(PYTEST_ENV) $(BARE_VENV)/bin/pytest --timeout=3600 \
		$(addprefix tests/backends/cuda/,on_device test_ahead_of_time.py test_command.py) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-slow: $(INSTALLED)
	SLOW=1 $(PYTEST_ENV) $(BIN)/$(PYTEST) --timeout=1800 $(ARGS)
	$(if $(ARGS),,$(MAKE) test-sanitized)

test-cuda: $(INSTALLED)
	SLOW=1 $(BIN)/pytest tests/backends/cuda --timeout=3600 $(ARGS)

# Without a card, `make test` interprets only enough families to call every operation.
test-families: $(INSTALLED)
	ALL_FAMILIES=1 $(BIN)/pytest tests/backends/cuda --timeout=3600 $(ARGS)

soak: $(INSTALLED)
	SOAK=1 $(BIN)/pytest tests/soak --capture=no --timeout=900 $(ARGS)

peers:
	PYTHON=$(PYTHON) benchmarks/peers/install.sh

bench: $(INSTALLED) peers
	$(BIN)/python -m benchmarks $(ARGS)

# `--separate-weights` takes any large file for a weight, even one that .dockerignore keeps from
# Docker, and then fails. So Cog gets a folder with nothing else, where the kernels are compiled too.
push:
	$(if $(IMAGE),,$(error Name the image: make push IMAGE=r8.im/OWNER/NAME))
	rm -rf $(STAGE)
	mkdir -p $(STAGE)
	tar -c --exclude=__pycache__ LICENSE $(CONFIG) predict.py requirements.txt src/tokenmill | tar -x -C $(STAGE)
	sed 's|.*/__pycache__|!__pycache__|' .dockerignore > $(STAGE)/.dockerignore
	cp -Rl weights $(STAGE)
	trap 'rm -rf "$(CURDIR)/$(STAGE)"' EXIT; cd $(STAGE) && \
		$(if $(ON_COGS_BASE),,$(NO_COGS_BASE)) $(COG) exec -f $(CONFIG) --use-cuda-base-image=false \
			-e XDG_CACHE_HOME=/tmp python -m tokenmill.entrypoints.cog.prebuild $(CONFIG) && \
		$(COG) push $(IMAGE) --separate-weights --use-cuda-base-image=false \
			$(if $(ON_COGS_BASE),,--use-cog-base-image=false) $(ARGS)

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

$(CLIENTS)/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS) --no-audit --no-fund
	touch $@

$(BARE_VENV)/installed: requirements-bare.txt
	$(IMAGE_PYTHON) -m venv $(BARE_VENV)
	$(BARE_VENV)/bin/pip install --quiet --requirement requirements-bare.txt
	touch $@
