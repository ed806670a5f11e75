PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick test-floors gpu lint

demo: .venv/installed
	$(BIN)/flwr-vfl demo

test: .venv/installed
	$(BIN)/python -m pytest

test-quick: .venv/installed
	$(BIN)/python -m pytest -m "not slow"

# Every dependency at the lowest version that pyproject.toml allows. It downloads about 3 GB.
test-floors: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-floors
	$(BIN)/uv pip install --quiet --python .venv-floors --resolution lowest-direct -e ".[test]"
	.venv-floors/bin/python -m pytest -m "not slow"

gpu: .venv/installed
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m simulations.devices $(DATA)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flwr_vfl needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
