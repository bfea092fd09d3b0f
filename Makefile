# Each target sets up what it needs in .venv. For example: make serve MODEL=Qwen/Qwen3-0.6B FLAGS="--port 8000"
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# The ends of the supported range of Pythons: a version, which uv finds or downloads, or a path.
OLDEST ?= 3.11
NEWEST ?= 3.15
BIN := .venv/bin
UV := .venv/uv/bin/uv
# A process for each of two cores, with one thread each unless a test asks for more.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve soak test test-slow test-all test-install test-ci test-agents test-oldest test-newest lint
.PHONY: environment-oldest environment-newest

serve: .venv/.runtime
	$(BIN)/radixlm serve $(MODEL) $(FLAGS)

test: .venv/.dev
	$(PYTEST)

test-slow: .venv/.clients .venv/.cluster
	$(PYTEST) -m slow

test-all: .venv/.clients .venv/.cluster
	$(PYTEST) -m ""

test-install: .venv/.dev
	$(BIN)/pytest tests/check_install.py

# The last two as one run, which keeps both cores busy and shares the fixtures.
test-ci: .venv/.clients .venv/.cluster
	$(PYTEST) -m "" -o python_files="test_*.py check_install.py" --durations 25

test-agents: .venv/.dev .venv/.agents
	$(BIN)/pytest tests/check_agents.py -rP

test-oldest test-newest: test-%: environment-%
	$(PYTEST)
test-oldest: BIN := .venv/oldest/bin
test-newest: BIN := .venv/newest/bin

# For example: make soak MINUTES=5 SEED=7 DEVICE=cuda FLAGS=--deterministic
MINUTES ?= 30
SEED ?= 0
DEVICE ?= cpu
soak: .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m soak --minutes $(MINUTES) --seed $(SEED) --device $(DEVICE) $(FLAGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without an NVIDIA driver, take the PyTorch release that the CPU path is measured with, if this Python has it.
.venv/.runtime: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	command -v nvidia-smi >/dev/null || $(BIN)/pip install "torch==2.13.0; python_version < '3.15'"
	$(BIN)/pip install -e .
	touch $@

# Without a GPU the kernels run in Triton's interpreter. Take the oldest supported release, and a NumPy
# that its interpreter works with.
.venv/.dev: .venv/.runtime
	$(BIN)/pip install -e ".[dev]"
	command -v nvidia-smi >/dev/null || test "$$(uname)" != Linux || $(BIN)/pip install \
		"triton==3.6.0; python_version < '3.15'" "numpy<2.4; python_version < '3.15'"
	touch $@

# Clients that the slow tests run in processes of their own, since they want other versions of our dependencies. SGLang
# is only a frontend here, and needs no more than the last four.
.venv/.clients: .venv/.dev
	rm -rf .venv/clients
	$(BIN)/pip install --no-compile --target .venv/clients google-genai litellm aiohttp ipython pybase64 requests
	$(BIN)/pip install --no-compile --target .venv/clients --no-deps sglang==0.5.3rc2
	touch $@

# Likewise Ray and SGLang's router, in the releases that the docs name.
.venv/.cluster: .venv/.dev
	rm -rf .venv/ray .venv/router
	$(BIN)/pip install --no-compile --target .venv/ray "ray==2.61.0; python_version < '3.15'"
	$(BIN)/pip install --no-compile --target .venv/router "sglang-router==0.3.2; python_version < '3.15'"
	touch $@

# The coding agents, in the releases that the docs name. They need Node.js.
.venv/.agents: .venv/.dev
	npm install --prefix .venv/agents --no-audit --no-fund \
		@openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5
	touch $@

# Every dependency, with those of two extras, at its lower bound. UV_TORCH_BACKEND=cpu leaves out CUDA's libraries.
environment-oldest: $(UV)
	$(UV) venv --clear --python $(OLDEST) .venv/oldest
	$(UV) pip compile --python .venv/oldest --resolution lowest-direct --no-deps --extra tools --extra video \
		pyproject.toml > .venv/oldest/bounds.txt
	$(UV) pip install --python .venv/oldest --constraints .venv/oldest/bounds.txt -e ".[dev]"

environment-newest: $(UV)
	$(UV) venv --clear --python $(NEWEST) .venv/newest
	$(UV) pip install --python .venv/newest -e ".[dev]"

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install uv
