PYTHON ?= python3
BIN := .venv/bin

VERSIONS_PYTHON := 3.11
CORE_NEEDS := dm-sonnet hypothesis pytest pytest-xdist scikit-learn
CORE := $(patsubst %,tests/capture/test_%.py,internals tap gradients keras watch patch nonfinite replay explain resuming)
# These tests run on each back end, and a process has only one. ARGS may pick none of them, which pytest tells by a 5.
ON_JAX := sh -c 'KERAS_BACKEND=jax "$$@" || [ $$? = 5 ]' - $(BIN)/python -m pytest -n 2 -o testpaths=tests/backends \
	$(patsubst %,--deselect %,$(filter-out tests/backends,$(wildcard tests/*)))

.PHONY: demo test test-all test-versions lint benchmarks

demo: .venv/installed
	$(BIN)/python examples/demo.py runs
	$(BIN)/capture report runs/demo -o runs/demo-report.html

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not cluster" $(ARGS)
	$(ON_JAX) -m "not slow and not cluster" $(ARGS)

test-all: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)
	$(ON_JAX) $(ARGS)

# The core tests on each set of versions in tests/versions/. `make test-on-colab` runs one set.
test-versions: test-on-oldest test-on-colab test-on-newest

test-on-colab: VERSIONS_PYTHON := 3.13
test-on-%: .venv/installed
	$(BIN)/python -m uv venv --quiet --clear --python $(VERSIONS_PYTHON) .venvs/$*
	$(BIN)/python -m uv pip install --quiet --python .venvs/$* --requirement tests/versions/$*.txt --editable . $(CORE_NEEDS)
	.venvs/$*/bin/python -m pytest -n 2 --dist loadfile -m "not slow and not cluster" $(CORE)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# accelerator.py and verdicts.py need more than .venv has. Each says what.
benchmarks: .venv/installed
	for benchmark in $(filter-out %/accelerator.py %/verdicts.py,$(wildcard benchmarks/[a-z]*.py)); do $(BIN)/python $$benchmark || exit 1; done

.venv/installed: pyproject.toml capture/_core/native.c
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
