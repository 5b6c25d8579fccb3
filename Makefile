# Each target builds the environment and the extension as needed.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
TORCH ?= torch==2.13.0
LIBTPU ?= libtpu==0.0.42.1
TIMM ?= timm==1.0.32 torchvision==0.28.0
TARGET ?= v6e-1
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
AGAINST ?= HEAD
WHEELS ?= dist
JOBS ?= $(shell nproc)
BIN := $(abspath $(VENV))/bin
LOCK = requirements-dev.lock
CPP = $(shell find csrc tests -name '*.cpp' -o -name '*.h')
# The accelerators' plugins take the whole device, so tests on them do not run in parallel.
WORKERS = $(if $(filter-out cpu simulated simulated:%,$(TORCH_TPU_PLATFORM)),0,$(JOBS))
export PATH := $(BIN):$(PATH)
# With the sources' paths made relative, ccache serves one checkout's objects to another.
export CCACHE_BASEDIR ?= $(CURDIR)/csrc

PIP = $(BIN)/pip install --quiet
# This project in place, with its dependencies. `make build` supplies the extension.
EDITABLE = --no-build-isolation -Cwheel.cmake=false -Ceditable.mode=inplace --editable
CONFIGURE = $(BIN)/cmake --log-level=WARNING -S . -G Ninja -DSYSTOLE_WERROR=ON \
  -DPython_EXECUTABLE=$(BIN)/python
HAS_DOCTEST := $(shell $(CXX) -E -x c++ -include doctest/doctest.h /dev/null > /dev/null 2>&1 && echo ON)
RELEASE = -DCMAKE_BUILD_TYPE=Release -DSYSTOLE_UNIT_TESTS=$(or $(HAS_DOCTEST),OFF)
NO_DOCTEST = The C++ unit tests need doctest, which Debian and Ubuntu call doctest-dev.

# Some stamps hold the setting that they were made with. As a prerequisite,
# `$(call unless_it_holds,STAMP,SETTING)` makes such a stamp again when the setting is another.
unless_it_holds = $(shell test "$$(cat $(1) 2> /dev/null)" = '$(2)' || echo FORCE)

.PHONY: setup setup-libtpu lock build wheel debug demo test test-unit sanitize test-full replay bench
.PHONY: test-simulated golden kernels titan lint lint-quick format has-doctest FORCE
.PHONY: setup-bench setup-vllm setup-sglang serve-vllm serve-sglang test-serving bench-serving

CUDA_PLUGIN = $(if $(filter cuda,$(TORCH_TPU_PLATFORM)),$(VENV)/.cuda)
# Google's vendor id is on the PCI bus of each TPU host.
MAY_HAVE_TPU = $(shell grep -ls 0x1ae0 /sys/bus/pci/devices/*/vendor)

setup: $(VENV)/.installed build $(VENV)/.libtpu $(CUDA_PLUGIN)

$(VENV)/.torch: $(call unless_it_holds,$(VENV)/.torch,$(TORCH))
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -c $(LOCK) '$(TORCH)'
	echo '$(TORCH)' > $@

# Enough to build, and to run the demo.
$(VENV)/.core: $(VENV)/.torch pyproject.toml $(LOCK)
	$(PIP) -c $(LOCK) cmake ninja scikit-build-core numpy tqdm
	$(PIP) -c $(LOCK) $(EDITABLE) .
	touch $@

$(VENV)/.installed: $(VENV)/.core requirements-dev.txt
	$(PIP) -c $(LOCK) -r requirements-dev.txt
	$(PIP) -c $(LOCK) $(EDITABLE) '.[pallas]'
	touch $@

$(VENV)/.libtpu: $(call unless_it_holds,$(VENV)/.libtpu,$(LIBTPU)) | $(VENV)/.core
	$(PIP) '$(LIBTPU)' || echo 'WARNING: $(LIBTPU) could not be installed, and the tests that' \
	  'compile for a TPU need it. `make setup-libtpu` tries again.' >&2
	echo '$(LIBTPU)' > $@

setup-libtpu: $(VENV)/.core
	$(PIP) '$(LIBTPU)'
	echo '$(LIBTPU)' > $(VENV)/.libtpu

# The plugin for the same CUDA as torch's.
$(VENV)/.cuda: $(VENV)/.core
	extra=$$($(BIN)/python -c 'import torch; print(torch.version.cuda)' | grep -o ^13); \
	  $(PIP) -c $(LOCK) $(EDITABLE) ".[cuda$$extra]"
	touch $@

setup-bench: setup $(VENV)/.bench $(VENV)/.timm

$(VENV)/.bench: $(VENV)/.installed requirements-bench.txt
	$(PIP) -c $(LOCK) -r requirements-bench.txt
	touch $@

# Off Python's path, since transformers works otherwise where it finds torchvision.
$(VENV)/.timm: $(call unless_it_holds,$(VENV)/.timm,$(TIMM)) | $(VENV)/.installed
	rm -rf $(VENV)/timm
	$(PIP) --no-deps --target $(VENV)/timm $(TIMM)
	echo '$(TIMM)' > $@

# The lock leaves out torch and its CUDA packages, which `TORCH=` chooses.
lock:
	$(PYTHON) -m venv --clear $(BUILD)/lock
	$(BUILD)/lock/bin/pip install --quiet --no-compile '$(TORCH)' -r requirements-dev.txt \
	  -r requirements-bench.txt
	$(BUILD)/lock/bin/pip install --quiet --no-compile $(EDITABLE) '.[pallas]'
	$(BUILD)/lock/bin/pip freeze --exclude-editable > $(BUILD)/lock/frozen.txt
	echo '# The exact versions of the development environment. `make lock` renews them.' > $(LOCK)
	grep -viE '^(torch|triton|(nvidia|cuda)[-_].*)==' $(BUILD)/lock/frozen.txt >> $(LOCK)

$(BUILD)/.configured: $(VENV)/.core $(call unless_it_holds,$(BUILD)/.configured,$(RELEASE))
	$(CONFIGURE) -B $(BUILD) $(RELEASE)
	echo '$(RELEASE)' > $@

build: $(BUILD)/.configured
	@$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target _C
	@$(BIN)/cmake --install $(BUILD) --prefix src > /dev/null

# For the torch that `TORCH=` names. That goes into an environment of its own, and .venv keeps its.
wheel:
	test -x $(BUILD)/wheel/bin/python || $(PYTHON) -m venv $(BUILD)/wheel
	$(BUILD)/wheel/bin/pip install --quiet --no-deps '$(TORCH)'
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BUILD)/wheel/bin/pip wheel --no-deps --wheel-dir $(WHEELS) .

debug: $(VENV)/.installed
	$(CONFIGURE) -B $(BUILD)/debug -DCMAKE_BUILD_TYPE=Debug
	$(BIN)/cmake --build $(BUILD)/debug -j $(JOBS) --target _C
	$(BIN)/cmake --install $(BUILD)/debug --prefix src > /dev/null

demo: build $(if $(MAY_HAVE_TPU),$(VENV)/.libtpu) $(CUDA_PLUGIN)
	$(BIN)/python examples/mingpt/train.py $(ARGS)

# A chip has one owner, so pytest itself leaves the chips to its ranks.
RANKS_ON_CHIPS = TORCH_TPU_PLATFORM=cpu $(BIN)/pytest -q tests/distributed/test_on_chips.py --ranks-on=tpu

test: setup $(if $(HAS_DOCTEST),test-unit)
	$(if $(HAS_DOCTEST),,@echo 'WARNING: $(NO_DOCTEST) They are skipped.' >&2)
	$(BIN)/pytest -q -n $(WORKERS) -m 'not slow and not engine' $(ARGS)
	$(if $(filter tpu,$(TORCH_TPU_PLATFORM)),$(RANKS_ON_CHIPS))

# Of the other folders, only the quick tests run a second time.
PYTEST_SIMULATED = TORCH_TPU_PLATFORM=simulated $(BIN)/pytest -q -n $(JOBS)
define run_simulated
	$(PYTEST_SIMULATED) tests/simulated $(1)
	$(PYTEST_SIMULATED) -m 'not slow' tests/conformance/test_slice.py \
	  tests/runtime/test_dynamic_shapes.py tests/integrations/test_growing_lengths.py \
	  tests/integrations/test_examples.py tests/features $(1)
endef

test-simulated: setup
	$(call run_simulated,$(ARGS))

has-doctest:
	@$(if $(HAS_DOCTEST),,echo '$(NO_DOCTEST)' >&2; false)

test-unit: has-doctest build
	$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target unit_tests
	$(BUILD)/unit_tests

ADDRESS_AND_UNDEFINED = address,undefined
define run_sanitized
	$(CONFIGURE) -B $(1) -DCMAKE_BUILD_TYPE=Debug -DSYSTOLE_UNIT_TESTS=ON -DSYSTOLE_SANITIZE=$(2)
	$(BIN)/cmake --build $(1) -j $(JOBS) --target unit_tests
	UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 $(1)/unit_tests $(3)
endef

# One program cannot have both the address and the thread sanitizer. The kernels' test has one thread.
sanitize: has-doctest $(VENV)/.installed
	$(call run_sanitized,$(BUILD)/asan,$(ADDRESS_AND_UNDEFINED))
	$(call run_sanitized,$(BUILD)/tsan,thread,--source-file-exclude='*kernels_test*')

# TorchTitan's pins clash with the other libraries', so it gets an environment on top of ours.
titan: setup $(BUILD)/titan/.installed

$(BUILD)/titan/.installed: $(VENV)/.torch | $(VENV)/.installed
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > $$(echo $(@D)/lib/python*/site-packages)/project.pth
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-compile --no-warn-conflicts \
	  '$(TORCH)' torchtitan==0.3.0 triton
	touch $@

# The engines' pins clash with each other's and with ours, so each has an environment of its own.
# They share the extension, which is built in place.
ENGINE_PIP = $(@D)/bin/pip install --quiet --no-compile
define start_engine_environment
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(ENGINE_PIP) '$(TORCH)' scikit-build-core
	! $(BIN)/pip show --quiet libtpu 2> /dev/null || $(ENGINE_PIP) '$(LIBTPU)'
	$(ENGINE_PIP) $(EDITABLE) '.[pallas]'
endef

setup-vllm: setup .venv-vllm/.installed
setup-sglang: setup .venv-sglang/.installed

# From source and for no device, since its wheels are for CUDA.
.venv-vllm/.installed: pyproject.toml $(VENV)/.torch $(VENV)/.libtpu
	$(start_engine_environment)
	$(ENGINE_PIP) setuptools wheel setuptools-scm setuptools-rust jinja2 packaging cmake ninja
	VLLM_VERSION_OVERRIDE=0.32.0 VLLM_TARGET_DEVICE=empty \
	  $(ENGINE_PIP) --no-build-isolation --no-binary vllm '$(TORCH)' vllm==0.32.0
	$(ENGINE_PIP) --no-deps torchvision==0.28.0
	touch $@

.venv-sglang/.installed: pyproject.toml requirements-sglang.txt $(VENV)/.torch $(VENV)/.libtpu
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

$(VENV)/llama.cpp: | $(VENV)/.installed
	micromamba create --yes --quiet --prefix $(abspath $@) -c conda-forge 'llama.cpp=*=cpu*' || echo \
	  'WARNING: llama.cpp could not be installed. A llama-server on the path will do.' >&2

bench-serving: setup-vllm setup-sglang $(VENV)/.bench $(VENV)/llama.cpp
	$(BIN)/python -m benchmarks $(or $(ARGS),$(addprefix serving_,speed step drafts memory overlap))

test-full: setup-bench test-unit titan setup-vllm setup-sglang
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup
	$(call run_simulated)
	$(BIN)/python -m tests.conformance --jobs $(if $(filter 0,$(WORKERS)),1,$(WORKERS)) \
	  --output $(BUILD)/conformance.jsonl $(ARGS)

replay: setup
	$(BIN)/python -m tests.replay --against '$(AGAINST)' --folder $(BUILD)/replay --jobs $(JOBS) $(ARGS)

golden: setup
	$(BIN)/pytest -q tests/ir/test_golden.py --update-golden

bench: setup-bench
	$(BIN)/python -m benchmarks $(ARGS)

kernels: setup
	$(BIN)/torch-tpu preflight --target $(TARGET) --shapes-only \
	  --bundle $(BUILD)/kernels-$(TARGET).bundle tools/common_ops.py $(ARGS)

# What needs no build.
lint-quick: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python tools/check_layers.py

lint: lint-quick build
	$(BIN)/mypy
	$(if $(HAS_DOCTEST),$(BIN)/cmake --build $(BUILD) -j $(JOBS) --target unit_tests)
	$(BIN)/python tools/tidy.py $(BUILD)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix --quiet --exit-zero .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)
