# Each target but `gpu` sets up its environment first.
# TORCH and BASE_PYTHON pick versions, as in TORCH='torch==2.11.*' BASE_PYTHON=python3.14.
VENV ?= .venv
TORCH ?= torch
BASE_PYTHON ?= python3
PYTHON = $(VENV)/bin/python
PYTEST = $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test smoke mock lint gpu

demo: $(VENV)/.ready
	$(PYTHON) docs/examples/demo.py

# Twice: on the device at hand, then through the Triton kernels in the interpreter.
test: $(VENV)/.ready
	$(PYTEST) $(ONLY)
	TRITON_INTERPRET=1 $(PYTEST) $(ONLY)

smoke:
	$(MAKE) test ONLY='-m smoke'

# The CUDA path's host code, on mock GPUs. ONLY=tests/patterns runs the whole pattern suite there.
MOCKED = -m 'gpu or smoke' tests/mock_gpu tests/patterns tests/test_backend.py \
	tests/test_compat.py tests/ops/test_compat.py
mock: $(VENV)/.ready
	$(PYTHON) -m tests.mock_gpu $(PYTEST) $(or $(ONLY),$(MOCKED))

lint: $(VENV)/.ready
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

# It installs nothing, since a GPU's machine may be offline. STEPS picks among its steps.
gpu:
	PYTHON=$(or $(wildcard $(PYTHON)),python3) benchmarks/gpu.sh build/gpu $(STEPS)

$(VENV)/.ready: pyproject.toml
	$(BASE_PYTHON) -m venv $(VENV)
	$(PYTHON) -m pip install -q uv
	UV_NATIVE_TLS=1 $(VENV)/bin/uv pip install -q --compile-bytecode -p $(PYTHON) -e '.[test,lint]' '$(TORCH)'
	touch $@
