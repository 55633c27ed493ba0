# `make demo` and `make test` set everything up inside this folder, apart from system drivers.
PYTHON ?= python3
BIN := .venv/bin
SYNC := .tools/bin/uv sync --locked --inexact --python .tools/bin/python
# The tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all programs lint setup

demo: setup
	$(BIN)/gingham demo

test: CHOICE := -m "not slow"
# PoCL spends far longer on optimising the tests' small kernels than on running them.
test: export POCL_EXTRA_BUILD_FLAGS := -cl-opt-disable
# Three workers keep two cores busy, since some tests wait for a timeout or for another process.
test test-all: setup
	$(MAKE) -j 2 lint programs
	$(BIN)/pytest -q -n 3 --dist worksteal $(CHOICE)

programs: setup
	$(BIN)/python scripts/provide_driver.py --tests

lint: setup
	$(SYNC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/.synced
	$(BIN)/python scripts/provide_driver.py

.venv/.synced: .tools/bin/uv pyproject.toml uv.lock $(wildcard src/gingham/*/*.[ch] src/gingham/*/*/*.[ch])
	$(SYNC) --no-dev --reinstall-package gingham
	touch $@

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
