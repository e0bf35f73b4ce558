PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

FLOORS ?= $(VENV)/floors

.PHONY: demo docs test test-floors lint

demo: $(VENV)/core
	$(BIN)/physzoo train cartpole --steps 6000 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

docs: $(VENV)/dev
	$(BIN)/sphinx-build -q -W -c docs . site
	@echo Open site/docs/index.html

test: $(VENV)/dev
	$(BIN)/pytest -n 2 -q

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/pytest -q $(TESTS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[all,dev]"
	touch $@

# Every dependency at its floor. On Linux, that torch is a CUDA build of several GB.
$(FLOORS)/installed: pyproject.toml tests/floors.py
	$(PYTHON) -m venv $(FLOORS)
	$(PYTHON) tests/floors.py > $(FLOORS)/pins.txt
	$(FLOORS)/bin/pip install -q -c $(FLOORS)/pins.txt -e ".[all,dev]"
	touch $@
