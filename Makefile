PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs lessons bench

demo: .venv/with-examples
	$(BIN)/python examples/quickstart.py

# Bytecode is cached, so that the tests that start a new process do not each compile ppl again.
test: .venv/with-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/with-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

lessons: $(patsubst examples/%.py,docs/lessons/%.md,$(wildcard examples/[0-9][0-9]_*.py))

docs/lessons/%.md: examples/%.py docs/tools/render_lessons.py | .venv/with-lessons
	$(BIN)/python docs/tools/render_lessons.py $<

bench: .venv/with-bench
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/derivatives.py
	$(BIN)/python benchmarks/mcmc.py
	$(BIN)/python benchmarks/fit.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/trying.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so each target installs only what it needs, and only once.
.venv/with-%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
