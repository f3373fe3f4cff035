# The first Python here that is 3.12 or later. Override with `make PYTHON=/path/to/python`.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
READY := .venv/.installed
# The tests and benchmarks start Python hundreds of times, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# On two cores a third worker uses the time that the others spend waiting for kernels and retries.
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup

.PHONY: lab test test-unit test-system site lint lessons benchmark

lab: $(READY)
	$(BIN)/ctxlab lab $(ARGS)

# Unit tests, and every lesson under papermill: offline against its saved outputs and claims, and live on loopback.
test: $(READY)
	$(PYTEST) tests

# Unit tests alone.
test-unit: $(READY)
	$(PYTEST) tests --ignore tests/claims --ignore-glob 'tests/test_*lessons.py'

# Needs Chromium, node, llama-server with a model, micromamba and a package index: see docs/development.md.
test-system: $(READY)
	$(BIN)/pytest --nbval notebooks
	$(BIN)/pytest -m system tests

site: $(READY)
	$(BIN)/python -m website

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Run the lessons and save their outputs, after a change that is meant to alter them.
lessons: $(READY)
	$(BIN)/python scripts/save_lessons.py

# The audit's benchmark needs logs to multiply: make benchmark LOGS=folder
benchmark: $(READY)
	for name in everything session request tool_search hook tradeoff serve lessons; do $(BIN)/python benchmarks/$$name.py || exit; done
	$(if $(LOGS),$(BIN)/python benchmarks/audit.py "$(LOGS)")

$(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "ctxlab needs Python 3.12 or later. The README has uv and conda routes that fetch one."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
