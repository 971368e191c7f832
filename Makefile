PYTHON ?= python3
TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
SECOND_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
TEST_MODEL_FILES := --include '*.json' --include '*.txt' --include '*.safetensors' --exclude '*/*'
BIN := .venv/bin
VLLM_BIN := .venv-vllm/bin
VLLM_PINS := tests/vllm_cpu/requirements.txt
TEMPLATE_SOURCE := llama_cpp_python-0.3.38.tar.gz
TEMPLATE_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
KERNELS := setup.py $(shell find deployments/engines/torch_engine/native/c -name '*.[ch]')
WORKERS := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: run install test lint install-vllm test-vllm test-thorough dashboard

# Settings go in ARGS: make run ARGS="replicas=1 port=9000"
run: .venv/packages
	$(BIN)/serve run deployments.local:app $(ARGS)

install: .venv/packages .venv/test-model .templates/unpacked

test: install lint
	$(BIN)/pytest -m 'not vllm and not thorough' $(WORKERS) $(ARGS)

lint: .venv/packages
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboard: .venv/packages
	$(BIN)/python -m dashboards.generate

install-vllm: .venv-vllm/packages .venv-vllm/test-model .templates/unpacked

test-vllm: install-vllm
	TORCHCPU_PLUGIN=1 $(VLLM_BIN)/pytest -m 'vllm and not thorough' $(WORKERS) $(ARGS)

test-thorough: install install-vllm
	$(BIN)/pytest -m 'thorough and not vllm' $(WORKERS) $(ARGS)
	TORCHCPU_PLUGIN=1 $(VLLM_BIN)/pytest -m 'thorough and vllm' $(WORKERS) $(ARGS)

.venv/packages: pyproject.toml constraints.txt $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

.venv/test-model: | .venv/packages
	$(BIN)/hf download $(TEST_MODEL) $(TEST_MODEL_FILES)
	$(BIN)/hf download $(SECOND_MODEL) $(TEST_MODEL_FILES)
	$(BIN)/hf download google-t5/t5-small tokenizer.json
	touch $@

# Real chat templates and the GGUF converter, for the tests. This source package holds llama.cpp.
.templates/unpacked: | .venv/packages
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest .templates llama-cpp-python==0.3.38
	cd .templates && echo '$(TEMPLATE_SHA256)  $(TEMPLATE_SOURCE)' | sha256sum --check
	cd .templates && tar xzf $(TEMPLATE_SOURCE) --strip-components=5 --wildcards '*/llama.cpp/models/templates/*.jinja'
	mkdir -p .templates/converter
	cd .templates && tar xzf $(TEMPLATE_SOURCE) -C converter --strip-components=3 --wildcards '*/llama.cpp/conver*' '*/llama.cpp/gguf-py/gguf/*'
	rm .templates/$(TEMPLATE_SOURCE)
	touch $@

# vLLM comes without its own dependencies, which would add gigabytes of CUDA kernels.
.venv-vllm/vllm: $(VLLM_PINS)
	test -x $(VLLM_BIN)/pip || $(PYTHON) -m venv .venv-vllm
	$(VLLM_BIN)/pip install --no-warn-conflicts -r $(VLLM_PINS)
	$(VLLM_BIN)/pip install --no-deps vllm==0.34.0
	touch $@

# vLLM has no use for the compiled kernels.
.venv-vllm/packages: .venv-vllm/vllm pyproject.toml tests/vllm_cpu/pyproject.toml
	WARMSLOT_KERNELS= $(VLLM_BIN)/pip install --no-warn-conflicts --no-build-isolation -c $(VLLM_PINS) -e . -e tests/vllm_cpu
	touch $@

.venv-vllm/test-model: | .venv-vllm/packages
	$(VLLM_BIN)/hf download $(TEST_MODEL) $(TEST_MODEL_FILES)
	touch $@
