# Needs only Python 3.11+ and make. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q

lint: setup
	$(BIN)/python -m pip install -q -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Where no OpenCL driver can build a kernel, this adds Intel's CPU runtime.
setup: $(VENV)/installed
	@$(BIN)/miopy devices >/dev/null 2>&1 || { \
		echo "No working OpenCL driver. Installing Intel's CPU runtime (about 800 MB, under Intel's licence)."; \
		$(BIN)/python -m pip install -q -e '.[cpu]' && $(BIN)/miopy devices; }

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@
