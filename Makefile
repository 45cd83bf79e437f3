# Every target sets up what it needs, in .venv and .cache.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# For Intel Arc: make demo TORCH_INDEX=https://download.pytorch.org/whl/xpu
TORCH_INDEX ?=
PROMPT ?= Why is the sky blue?
# Each worker needs about 1 GiB for the tests, and up to 9 GB for the full xpu-check.
JOBS ?= 2
# For xpu-check: short, full or candidates; and types in place of the form's own.
FORM ?= full
TYPES ?=

BIN := .venv/bin
GRANITE := .cache/granite-3.1-1b-a400m-instruct-IQ4_XS.gguf
LLAMA := .cache/llama
XPU := .cache/xpu
CLIENTS := .cache/clients

.PHONY: demo test test-slow test-clients xpu-check lint

demo: $(GRANITE) .venv/.package
	$(BIN)/strata-triton generate $(GRANITE) "$(PROMPT)" --temperature 0 --max-tokens 200

test: .venv/.tools
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(JOBS) --dist worksteal

test-slow: .venv/.tools $(LLAMA)/cpu/libllama.so $(GRANITE)
	$(BIN)/python -m pytest -m slow

# In a network namespace that has only loopback, so that no client can reach another host.
test-clients: .venv/.tools $(CLIENTS)/.tools $(GRANITE)
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python -m pytest -m clients tests/clients'

xpu-check: .venv/.tools $(XPU)/.tools
	$(XPU)/venv/bin/python -m tests.xpu $(FORM) --jobs $(JOBS) --types $(TYPES)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install "$(TORCH)" $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(BIN)/python -m pip install -e .
	touch $@

# The plain Triton of the dev extra would overwrite Intel's, so there the tools come by name.
.venv/.tools: .venv/.package
	if $(BIN)/python -c 'import triton.backends.intel' 2>/dev/null; \
	then $(BIN)/python -m pip install -e '.[server]' anthropic matplotlib mypy openai playwright pytest pytest-xdist \
		ruff 'setuptools>=77' 'transformers>=5' types-psutil; \
	else $(BIN)/python -m pip install -e '.[dev]'; fi
	touch $@

$(XPU)/.tools: tests/xpu/setup.sh | .venv/.tools
	bash tests/xpu/setup.sh $(XPU) $(BIN)/python
	touch $@

$(CLIENTS)/.tools: tests/clients/package.json tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)/venv
	$(CLIENTS)/venv/bin/python -m pip install -r tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS) --no-audit --no-fund
	touch $@

$(GRANITE): | .venv/.package
	$(BIN)/strata-triton convert hf:ibm-granite/granite-3.1-1b-a400m-instruct $@

$(LLAMA)/cpu/libllama.so: | .venv/.package
	PATH="$(CURDIR)/$(BIN):$$PATH" bash perf/llama_build.sh pack $(LLAMA)
	bash perf/llama_build.sh cpu $(LLAMA)/llama.tar.xz $(LLAMA)/cpu
