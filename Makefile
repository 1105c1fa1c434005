# Each target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
# Two for each processor, since many tests wait for other programs.
WORKERS ?= $(shell echo $$((2 * $$(nproc 2>/dev/null || echo 2))))
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=$(WORKERS) --maxprocesses=8 --dist=worksteal
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-all lint bench lock

demo: .venv/runtime
	@$(BIN)/gateway demo

test: .venv/development
	$(PYTEST) -m "not slow" $(ARGS)

test-all: .venv/development
	$(PYTEST) $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/development
	@$(BIN)/python -m benchmarks $(ARGS)

lock:
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file requirements-dev.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/runtime: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) --constraint requirements-dev.txt --editable .
	@touch $@

.venv/development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(PIP) --no-deps --requirement requirements-dev.txt --editable .
	@touch $@ .venv/runtime
