PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint benchmarks

demo: .venv/installed
	$(BIN)/python examples/demo.py runs
	$(BIN)/capture report runs/demo -o runs/demo-report.html

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow and not cluster" $(ARGS)

test-all: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# accelerator.py needs more than .venv has; docs/reference/cost.md says what.
benchmarks: .venv/installed
	for benchmark in $(filter-out %/accelerator.py,$(wildcard benchmarks/[a-z]*.py)); do $(BIN)/python $$benchmark || exit 1; done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
