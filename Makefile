PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: test lint opinfo demo bench

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

opinfo: $(READY)
	$(BIN)/python -m tests.engine.rules.opinfo

demo: $(READY)
	$(BIN)/python examples/demo.py

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@
