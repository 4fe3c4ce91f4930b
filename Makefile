PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-versions lint docs lessons bench

demo: .venv/with-examples
	$(BIN)/python examples/quickstart.py

# Bytecode is cached, so that the tests that start a new process do not each compile ppl again.
test: .venv/with-test
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-gpu: .venv/with-test
	PPL_TEST_DEVICE=cuda $(BIN)/python -m pytest -q tests/devices/on_device.py

# The oldest and the newest combination that can be installed. micromamba supplies the Pythons.
# conda-forge has few of torch's releases, so torch comes from PyPI: several GB for each.
test-versions: test-on-oldest test-on-newest

PYTHON_oldest := 3.11
PIP_oldest := torch==2.11.0 llvmlite==0.44.0 numba
PYTHON_newest := 3.14

test-on-%: .venv/%/installed
	PYTHONDONTWRITEBYTECODE= .venv/$*/bin/python -m pytest -q -n 2 --dist worksteal

.PRECIOUS: .venv/%/installed
.venv/%/installed: setup.cfg
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/$* -c conda-forge pip python=$(PYTHON_$*)
	.venv/$*/bin/python -m pip install --quiet -e ".[test]" $(PIP_$*)
	touch $@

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
	$(BIN)/python benchmarks/compare.py --suite structured
	$(BIN)/python benchmarks/compare.py --suite scans
	$(BIN)/python benchmarks/compare.py --engines ppl numpyro ppl-loop pyro
	$(BIN)/python benchmarks/compare.py --suite gaussian_processes --engines ppl pyro
	$(BIN)/python benchmarks/after_svi.py
	$(BIN)/python benchmarks/hard.py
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
