# Each target first sets up .venv with the tested versions.
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
PYTHON ?= $(shell for python in python3.15 python3 python; do $$python $(IS_SUPPORTED) && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt
# Tiny models gain nothing from threads, so the tests use one process per core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run test test-exhaustive pytest quick checks bench api-reference

run: .venv/ready
	$(BIN)/python train.py $(ARGS)

test: checks pytest

pytest: .venv/ready-dev
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-exhaustive: .venv/ready-dev
	$(PYTEST) -m exhaustive $(ARGS)

quick: checks
	$(PYTEST) -q -m "not slow and not exhaustive" $(ARGS)

checks: .venv/ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

api-reference: .venv/ready-dev
	$(BIN)/python scripts/generate_api_reference.py

$(BIN)/uv: .python-version
	@test -n "$(PYTHON)" && $(PYTHON) $(IS_SUPPORTED) || \
		{ echo "Python 3.15 or later is required. Specify it with: make PYTHON=/path/to/python"; exit 1; }
	$(BIN)/python $(IS_SUPPORTED) || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	touch $@

.venv/ready: $(BIN)/uv pyproject.toml constraints.txt
	$(INSTALL) --editable .
	touch $@

.venv/ready-dev: .venv/ready
	$(INSTALL) --editable '.[dev]'
	touch $@
