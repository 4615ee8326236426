# Each target sets up .venv by itself. PYTHON is the interpreter that it is made from.
PYTHON ?= python3
BIN := .venv/bin
WORKERS := 2
LOOPBACK := $(if $(filter Darwin,$(shell uname -s)),lo0,lo)

# pip is told to compile nothing, so with this set each process would compile all that it imports, PyTorch included.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu lint pytest bench
.NOTPARALLEL:

demo: .venv/examples.stamp
	$(BIN)/python examples/train_gpt2.py $(ARGS)

test: SELECT := -m "not slow"
test test-all: lint pytest

test-gpu: SELECT := --cuda -m "gpu or any_device"
test-gpu: WORKERS := 8
test-gpu: pytest

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy benchmarks examples
	$(BIN)/lint-imports

# Neighbouring tests share fixtures and inferred shapes, and worksteal keeps them in one process.
pytest: .venv/dev.stamp
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 GLOO_SOCKET_IFNAME=$(LOOPBACK) $(BIN)/pytest -n $(WORKERS) --dist worksteal $(SELECT) $(ARGS)

# A missed target in one benchmark must not hide the figures of the next.
bench: .venv/dev.stamp
	status=0; for name in real_work long_rows step_time graph_breaks decoding peak_memory host_time compile_time load_memory plan_time predictions fit_overhead tune_search autotune; do \
	  $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

# Python compiles the few modules that are imported, which is quicker than compiling them all.
.venv/examples.stamp .venv/dev.stamp: .venv/%.stamp: pyproject.toml .venv/torch.stamp
	$(BIN)/python -m pip install --no-compile -e ".[$*]"
	touch $@

# The tested torch goes in first, so that nothing else picks another release or build.
.venv/torch.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --no-compile torch==2.13.0
	touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	  echo "apir needs Python 3.11 or newer, and '$(PYTHON)' is older or missing. Try: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; \
	  exit 1; }
	$(PYTHON) -m venv .venv
