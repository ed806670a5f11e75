PYTHON ?= python3
BIN := .venv/bin
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
FLOWER_TESTS := tests/test_flower.py tests/strategies/test_vertical.py tests/clients/test_app.py \
	tests/transport/test_discovery.py tests/compatibility tests/cli/test_train.py

# A file's tests share their fixtures, so each file stays in one worker.
PARALLEL := -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-quick test-oldest-flower test-floors gpu lint

demo: .venv/installed
	$(BIN)/flwr-vfl demo

test: .venv/installed
	$(BIN)/python -m pytest $(PARALLEL)

test-quick: .venv/installed
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow"

# Flower 1.21 and what it pins, in an environment that takes all the rest from .venv.
test-oldest-flower: .venv-oldest-flower/installed
	.venv-oldest-flower/bin/python -m pytest -m "not slow" $(FLOWER_TESTS)

# Every dependency at the lowest version that pyproject.toml allows. It downloads about 3 GB.
test-floors: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-floors
	$(BIN)/uv pip install --quiet --python .venv-floors --resolution lowest-direct -e ".[test]" \
		"fastapi>=0.115" "uvicorn>=0.30"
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

.venv-oldest-flower/installed: .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/shared.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts -e . "flwr==1.21.0"
	touch $@
