# Every target creates what it needs: Python packages in .venv, other programs in .tools.

PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/.installed
# Arguments for pytest or the benchmarks, such as ARGS='-k drain'.
ARGS ?=
# The tests start Python hundreds of times, and each start would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo down local quick test pytest lint e2e test-vllm bench generate constraints

help: ## List these targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 14

$(ENV): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
		--compile-bytecode --editable '.[dev]'
	touch $@

demo: $(ENV) ## Start a sandbox cluster, install the chart and stream an answer (needs root)
	$(BIN)/python -m e2e.demo

down: ## End the sandbox cluster
	if [ -e $(ENV) ]; then $(BIN)/python -m e2e.sandbox down; fi

local: $(ENV) ## Run the router and simulated engines as plain processes
	$(BIN)/python -m e2e.local $(ARGS)

lint: $(ENV) ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(ENV) ## Run the tests that need no process, API server or real clock
	$(BIN)/pytest tests -m 'not slow' --numprocesses=logical --maxprocesses=4 --dist=loadfile $(ARGS)

test: $(ENV) ## Lint, and run all of tests/ meanwhile
	$(MAKE) --no-print-directory --jobs=2 lint pytest

# Most slow tests wait for a process, so there are more workers than a small machine has cores.
pytest: $(ENV)
	$(BIN)/pytest tests --numprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)

e2e: $(ENV) ## Run e2e/ on the sandbox, or on the cluster that E2E_KUBECONFIG names
	$(BIN)/pytest e2e $(ARGS)

test-vllm: $(ENV) ## Run the contract tests against real vLLM on the CPU
	$(BIN)/python -m tests.vllm $(ARGS)

bench: $(ENV) ## Measure the router beside its peers
	$(BIN)/python -m benchmarks.router $(ARGS)

generate: $(ENV) ## Rewrite the CRDs and their reference pages from the models
	$(BIN)/python -m epd_operator.generate

constraints: $(ENV) ## Pin the newest versions that pyproject.toml allows
	{ head -1 constraints.txt; echo uv | $(BIN)/uv pip compile --quiet --extra dev --no-header \
		--no-annotate pyproject.toml -; } > constraints.new
	mv constraints.new constraints.txt
