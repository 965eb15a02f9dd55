# Every target sets up .venv first. BUILD.md has the details.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
NEWEST_PYTHON ?= $(shell $(PYTHON) .ci/newest_python.py)
NEWEST_VENV ?= .venv-newest

# The extra that matches the driver: `cuda13`, `cuda12`, or nothing without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/cuda\1/p' | sed 's/cuda1[4-9]/cuda13/')
comma := ,
INSTALLED := $(VENV)/installed
CXX_SOURCES := $(shell find csrc tests -name '*.cc' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test verify sweep test-newest lint format install install-newest clean

demo: $(INSTALLED)
	$(BIN)/python examples/train_packed.py $(ARGS)

test: $(INSTALLED)
	JAX_PLATFORMS=cpu $(BIN)/pytest -n $(JOBS) -m 'not verify and not sweep and not gpu' $(ARGS)
	$(if $(CUDA),$(BIN)/pytest -m gpu $(ARGS))

verify: $(INSTALLED)
	JAX_PLATFORMS=cpu $(BIN)/pytest -n $(JOBS) -m 'verify and not sweep and not gpu' $(ARGS)

sweep: $(INSTALLED)
	JAX_PLATFORMS=cpu $(BIN)/pytest -n $(JOBS) -m 'sweep and not gpu' $(ARGS)

test-newest: install-newest
	JOBS=$(JOBS) .ci/smoke $(NEWEST_VENV) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=. $(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

install: $(INSTALLED)

$(INSTALLED): $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check \
		--config-settings=cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=$(if $(WERROR),ON,OFF) \
		--editable '.[dev$(if $(CUDA),$(comma)$(CUDA))]'
	touch $@

# Always from nothing, so that pip resolves what a new user gets today.
install-newest:
	$(or $(NEWEST_PYTHON),$(error Set NEWEST_PYTHON to a Python newer than $(PYTHON))) \
		-m venv --clear $(NEWEST_VENV)
	$(NEWEST_VENV)/bin/pip install --quiet --disable-pip-version-check '.[flax]'
	$(NEWEST_VENV)/bin/python -I -c 'from jax_fa4.flax import Attention, LinenAttention'
	$(NEWEST_VENV)/bin/pip install --quiet --disable-pip-version-check 'jax-fa4[dev]'

clean:
	rm -rf $(VENV) $(NEWEST_VENV) build dist .mypy_cache .pytest_cache .ruff_cache .hypothesis
