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

# That extra pins older libraries. They go here, in front of those of the main environment, so torch is shared.
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(ZOO)/installed: $(VENV)/installed-for-tests
	$(BIN)/python -m venv $(ZOO)
	$(BIN)/python $(PACKAGES) > "$$($(ZOO)/bin/python $(PACKAGES))/main.pth"
	$(ZOO)/bin/python -m pip install --quiet --editable '.[robustbench]'
	touch $@
