# Each target builds the environment and the extension as needed.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
TORCH ?= torch==2.13.0
LIBTPU ?= libtpu==0.0.42.1
TARGET ?= v6e-1
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
AGAINST ?= HEAD
JOBS ?= $(shell nproc)
BIN := $(abspath $(VENV))/bin
CPP = $(shell find csrc -name '*.cpp' -o -name '*.h')
# The accelerators' plugins take the whole device, so only the CPU plugin runs tests in parallel.
WORKERS = $(if $(filter-out cpu,$(TORCH_TPU_PLATFORM)),0,$(JOBS))
export PATH := $(BIN):$(PATH)

.PHONY: setup build demo test test-full replay bench kernels titan lint format
.PHONY: setup-vllm setup-sglang serve-vllm serve-sglang test-serving bench-serving

setup: build $(if $(filter cuda,$(TORCH_TPU_PLATFORM)),$(VENV)/.cuda)

$(VENV)/.installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet '$(LIBTPU)' || echo 'WARNING: $(LIBTPU) could not be installed.' \
	  'Nothing can be compiled for a TPU without it, and the tests that do so will be skipped.' >&2
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e . \
	  -Cwheel.cmake=false -Ceditable.mode=inplace
	touch $@

$(VENV)/.cuda: $(VENV)/.installed
	$(BIN)/pip install --quiet 'jax-cuda12-plugin[with-cuda]==0.10.2'
	touch $@

$(BUILD)/build.ninja: | $(VENV)/.installed
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release -DSYSTOLE_WERROR=ON \
	  -DPython_EXECUTABLE=$(BIN)/python

build: $(VENV)/.installed $(BUILD)/build.ninja
	@$(BIN)/cmake --build $(BUILD) -j $(JOBS)
	@$(BIN)/cmake --install $(BUILD) --prefix src > /dev/null

demo: setup
	$(BIN)/python examples/mingpt/train.py $(ARGS)

test: setup
	$(BIN)/pytest -q -n $(WORKERS) -m 'not slow and not engine' $(ARGS)

# TorchTitan's pins clash with the other libraries', so it gets an environment on top of ours.
titan: setup $(BUILD)/titan/.installed

$(BUILD)/titan/.installed: | $(VENV)/.installed
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > $$(echo $(@D)/lib/python*/site-packages)/project.pth
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-warn-conflicts '$(TORCH)' torchtitan==0.3.0 triton
	touch $@

# The engines' pins clash with each other's and with ours, so each has an environment of its own.
# They share the extension, which is built in place.
ENGINE_PIP = $(@D)/bin/pip install --quiet --no-compile
define start_engine_environment
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(ENGINE_PIP) '$(TORCH)' $(shell grep -E '^(jax|scikit-build-core|wrapt|xla-cpu-pjrt)\b' requirements-dev.txt | xargs printf "'%s' ")
	! $(BIN)/pip show --quiet libtpu 2> /dev/null || $(ENGINE_PIP) '$(LIBTPU)'
	$(ENGINE_PIP) --no-deps --no-build-isolation -e . -Cwheel.cmake=false -Ceditable.mode=inplace
endef

setup-vllm: setup .venv-vllm/.installed
setup-sglang: setup .venv-sglang/.installed

# From source and for no device, since its wheels are for CUDA.
.venv-vllm/.installed: pyproject.toml | $(VENV)/.installed
	$(start_engine_environment)
	$(ENGINE_PIP) setuptools wheel setuptools-scm setuptools-rust jinja2 packaging cmake ninja
	VLLM_VERSION_OVERRIDE=0.32.0 VLLM_TARGET_DEVICE=empty \
	  $(ENGINE_PIP) --no-build-isolation --no-binary vllm '$(TORCH)' vllm==0.32.0
	touch $@

.venv-sglang/.installed: pyproject.toml requirements-sglang.txt | $(VENV)/.installed
	$(start_engine_environment)
	$(ENGINE_PIP) --no-warn-conflicts '$(TORCH)' -r requirements-sglang.txt
	$(ENGINE_PIP) --no-deps sglang==0.5.21 torchvision==0.28.0
	touch $@

serve-vllm: setup-vllm
	DO_NOT_TRACK=1 .venv-vllm/bin/vllm serve '$(MODEL)' --port $(PORT) $(ARGS)

serve-sglang: setup-sglang
	DO_NOT_TRACK=1 .venv-sglang/bin/python -m sglang.launch_server --device tpu \
	  --model-path '$(MODEL)' --port $(PORT) $(ARGS)

test-serving: setup-vllm setup-sglang
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup -m 'engine and not slow' $(ARGS)

bench-serving: setup-vllm setup-sglang
	$(BIN)/python -m benchmarks serving_speed serving_step $(ARGS)

test-full: setup titan setup-vllm setup-sglang
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup
	$(BIN)/python -m tests.conformance --jobs $(if $(filter 0,$(WORKERS)),1,$(WORKERS)) \
	  --output $(BUILD)/conformance.jsonl $(ARGS)

replay: setup
	$(BIN)/python -m tests.replay --against '$(AGAINST)' --folder $(BUILD)/replay --jobs $(JOBS) $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

kernels: setup
	$(BIN)/torch-tpu preflight --target $(TARGET) --shapes-only \
	  --bundle $(BUILD)/kernels-$(TARGET).bundle tools/common_ops.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py $(BUILD)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)
