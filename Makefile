# Each target sets up what it needs in .venv. For example: make serve MODEL=Qwen/Qwen3-0.6B FLAGS="--port 8000"
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# A process for each of two cores, with one thread each unless a test asks for more.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: serve test test-slow test-all test-ray lint

serve: .venv/.runtime
	$(BIN)/radixlm serve $(MODEL) $(FLAGS)

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.clients
	$(PYTEST) -m slow

test-all: .venv/.clients
	$(PYTEST) -m ""

test-ray: .venv/.dev
	test -d .venv/ray || $(BIN)/pip install --no-compile --target .venv/ray ray
	$(BIN)/pytest -m slow tests/replicas/test_ray.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without an NVIDIA driver, take the PyTorch release that the CPU path is tested with.
.venv/.runtime: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	command -v nvidia-smi >/dev/null || $(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -e .
	touch $@

# Without a GPU the kernels run in Triton's interpreter. Take the release that they have run on: the interpreter of
# 3.9 mistypes scalar masks.
.venv/.dev: .venv/.runtime
	$(BIN)/pip install -e ".[dev]"
	command -v nvidia-smi >/dev/null || test "$$(uname)" != Linux || $(BIN)/pip install triton==3.6.0
	touch $@

# Clients that the slow tests run in processes of their own, since they want other versions of our dependencies. SGLang
# is only a frontend here, and needs no more than the last four.
.venv/.clients: .venv/.dev
	rm -rf .venv/clients
	$(BIN)/pip install --no-compile --target .venv/clients google-genai litellm aiohttp ipython pybase64 requests
	$(BIN)/pip install --no-compile --target .venv/clients --no-deps sglang==0.5.3rc2
	touch $@
