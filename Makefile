PYTHON ?= python3
TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run install test lint

# Settings go in ARGS: make run ARGS="replicas=1 port=9000"
run: .venv/packages
	$(BIN)/serve run deployments.local:app $(ARGS)

install: .venv/packages .venv/test-model

test: install lint
	$(BIN)/pytest $(ARGS)

lint: .venv/packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/packages: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

.venv/test-model: | .venv/packages
	$(BIN)/hf download $(TEST_MODEL) --include '*.json' --include '*.txt' --include '*.safetensors' --exclude '*/*'
	touch $@
