PYTHON ?= python3
PYTHON313 ?= python3.13
BIN := .venv/bin
GPU_COMPILER := .venv/compile
NEWEST := .venv-newest
PYTEST := -m pytest -q --numprocesses=2 --dist=worksteal
# As pip would, but on every core. Like pip, it passes over files written for a newer Python.
# It leaves out the largest folders, of which little is ever imported.
COMPILE_BYTECODE := -m compileall -qq -j 0 -x '/(tests|testing|transformers/models|sympy|_inductor)/'
# Tests start many processes. Without bytecode, each would compile JAX and PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-newest lint

run: .venv/installed
	$(BIN)/mvot run $(FLAGS)

test: .venv/installed-test
	$(BIN)/python $(PYTEST) -m "not slow" $(FLAGS)

test-slow: .venv/installed-compile
	PYTHONPATH="$$(echo "$(CURDIR)"/$(GPU_COMPILER)/lib/*/site-packages)" $(BIN)/python $(PYTEST) -m slow $(FLAGS)

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python $(PYTEST) $(FLAGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The pip that comes with Python 3.11 takes three times as long to install.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/installed: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-test: setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[test]"
	$(BIN)/python $(COMPILE_BYTECODE) .venv/lib || true
	touch $@ .venv/installed

# XLA's GPU compiler, for the slow tests. It lies apart, since JAX complains of it with no GPU.
.venv/installed-compile: .venv/installed-test
	$(BIN)/python -m pip install --quiet --prefix $(GPU_COMPILER) "mvot-jax[compile]"
	touch $@

# conda-forge also has setup.py's PyTorch without CUDA, which saves pip several GB.
$(NEWEST)/bin/python:
	@if $(PYTHON313) --version > /dev/null 2>&1; then \
	  $(PYTHON313) -m venv $(NEWEST); \
	elif command -v micromamba > /dev/null; then \
	  micromamba create --yes --quiet --prefix "$(CURDIR)/$(NEWEST)" --override-channels \
	    --channel conda-forge python=3.13 pip pytorch-cpu=2.14.1; \
	else \
	  echo "test-newest needs Python 3.13: set PYTHON313=PATH, or install micromamba" >&2; exit 1; \
	fi

$(NEWEST)/installed: setup.py | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --editable ".[test,compile]"
	$(NEWEST)/bin/python $(COMPILE_BYTECODE) $(NEWEST)/lib || true
	touch $@
