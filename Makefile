PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes. Without bytecode, each would compile JAX and PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint

run: .venv/installed
	$(BIN)/mvot run $(FLAGS)

test: .venv/installed-test
	$(BIN)/python -m pytest -q --numprocesses=2 --dist=loadscope --no-loadscope-reorder $(FLAGS)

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
	touch $@ .venv/installed
