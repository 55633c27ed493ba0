# `make demo` and `make test` set everything up inside this folder, apart from system drivers.
PYTHON ?= python3
BIN := .venv/bin
SYNC := .tools/bin/uv sync --locked --inexact --python .tools/bin/python
# The tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-windows test-vendors wheels programs lint setup

demo: setup
	$(BIN)/gingham demo

test: CHOICE := -m "not slow"
# PoCL spends far longer on optimising the tests' small kernels than on running them.
test: export POCL_EXTRA_BUILD_FLAGS := -cl-opt-disable
# Three workers keep two cores busy, since some tests wait for a timeout or for another process.
test test-all: setup .venv/.torch
	$(MAKE) -j 2 lint programs
	$(BIN)/pytest -q -n 3 --dist worksteal $(CHOICE)

WHEELS := manylinux_2_17_x86_64 manylinux_2_17_aarch64 win_amd64 macosx_11_0_arm64
wheels: $(WHEELS:%=wheel-%)

# Each is built from a fresh source archive, which also goes into dist. Zig is installed once for all.
wheel-%: .tools/bin/uv
	.tools/bin/uv pip install --quiet --python .tools/bin/python --group build
	WHEEL_PLATFORM=$* .tools/bin/uv build --quiet --no-build-isolation --python .tools/bin/python

test-windows: setup .venv/.torch wheel-win_amd64
	$(BIN)/python scripts/windows.py $(ROUTES)

test-vendors: setup
	PYTHONPATH=benchmarks GINGHAM_DEVICE=host $(BIN)/python scripts/vendors.py $(CARDS)

programs: setup
	$(BIN)/python scripts/provide_driver.py --tests

lint: setup
	$(SYNC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/.synced
	$(BIN)/python scripts/provide_driver.py

.venv/.synced: .tools/bin/uv pyproject.toml setup.py uv.lock $(wildcard src/gingham/*/*.[ch] src/gingham/*/*/*.[ch])
	$(SYNC) --no-dev --reinstall-package gingham
	touch $@

# PyPI's torch for Linux brings 3 GB of CUDA. Pip can be configured to take a build for the CPU instead.
.venv/.torch: | .venv/.synced
	.tools/bin/pip --python $(BIN)/python install --quiet --no-compile torch==2.13.0
	touch $@

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
