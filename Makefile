# Each target builds the environment and the extension as needed.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
BIN := $(abspath $(VENV))/bin
TORCH ?= torch==2.13.0
export PATH := $(BIN):$(PATH)

.PHONY: build
build:
	@test -f $(BUILD)/build.ninja || cmake -S . -B $(BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release -DSYSTOLE_WERROR=ON -DPython_EXECUTABLE=$(BIN)/python
	@cmake --build $(BUILD) -j $$(nproc) -- -k 0
	@cmake --install $(BUILD) --prefix src > /dev/null
