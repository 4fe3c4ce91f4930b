PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/with-examples
	$(BIN)/python examples/quickstart.py

test: .venv/with-test
	$(BIN)/python -m pytest -q -n 2

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so each target installs only what it needs, and only once.
.venv/with-%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
