PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test pytest lint docs

demo: $(VENV)/.has-dgpath
	$(BIN)/dgpath bench --algo masf --backbone alexnet

# The checks of `lint` use one core, so the tests run beside them.
test: $(VENV)/.has-dev-tools
	$(MAKE) --jobs 2 lint pytest

# Compiled first, for the many processes that the tests start. The two workers have one thread each, or they
# would fight over the cores. Each takes whole files, so that a file's fixtures are made once.
pytest: $(VENV)/.has-dev-tools
	$(BIN)/python -m compileall -q dgpath plugins
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.has-dev-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python docs/generate.py --check

docs: $(VENV)/.has-dgpath
	$(BIN)/python docs/generate.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-dgpath: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.has-dev-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $(VENV)/.has-dgpath $@
