# Needs only Python 3.11+ and make. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint setup cross rusticl arm lowest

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

# Other devices and older libraries. CI runs a part of each but `arm`. The first three need Debian 12, and root.
cross: setup
	.ci/toolchains gpu
	$(BIN)/python -m tools.cross_compile

rusticl: setup
	.ci/toolchains gpu
	.ci/rusticl $(BIN)/python -m pytest -q tests/solvers/test_tiny_kernels.py -m tiny -k gpu

ARM_SOLVERS ?= DirectChannelsLast DirectChannelsFirst WinogradFused DepthwiseRows ImplicitGemm
arm:
	.ci/toolchains arm
	.ci/arm -m miopy check --cases 2 $(ARM_SOLVERS:%=--solver %) --report .toolchains/arm/report.txt

TESTS ?= -n auto
lowest: setup
	VENV=$(VENV) EXTRAS="onnx ray torch" .ci/lowest $(TESTS)

# Where no OpenCL driver can build a kernel, this adds Intel's CPU runtime.
setup: $(VENV)/installed
	@$(BIN)/miopy devices >/dev/null 2>&1 || { \
		echo "No working OpenCL driver. Installing Intel's CPU runtime (about 800 MB, under Intel's licence)."; \
		$(BIN)/python -m pip install -q -e '.[cpu]' && $(BIN)/miopy devices; }

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@
