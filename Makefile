PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ZOO := $(VENV)/robustbench

.PHONY: demo test

demo: $(VENV)/installed
	$(BIN)/dtape demo

test: $(VENV)/installed-for-tests $(ZOO)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist worksteal
	$(ZOO)/bin/python -m pytest -m robustbench tests/test_classifiers.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev,hf]'
	touch $@ $(VENV)/installed

# That extra holds torch and other libraries back, so its tests have an environment of their own.
$(ZOO)/installed: pyproject.toml
	$(PYTHON) -m venv $(ZOO)
	$(ZOO)/bin/python -m pip install --quiet --editable '.[robustbench]' pytest
	touch $@
