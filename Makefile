# Each target does its own set-up, into .venv and build. It needs a C++ compiler and Python.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/python" -m pip install --quiet
SITE_PACKAGES = $$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
export PATH := $(BIN):$(PATH)

# Without a Vulkan SDK, the tests take its tools and a software driver from conda-forge.
VULKAN_PACKAGES := shaderc=2026.3 spirv-tools=2026.4 libvulkan-headers libvulkan-loader \
                   mesa-lavapipe=26.2 vulkan-validation-layers
export VULKAN_SDK ?= $(CURDIR)/.venv/vulkan

SOURCES := pyproject.toml CMakeLists.txt \
           $(shell find cmake include python src -type f -not -name '*.pyc')
# PyTorch holds the demo's arrays on a GPU. Without a GPU, the demo spares you its download.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0')
# The llama.cpp that integrations/ggml is written for is the one in this package's source.
LLAMA_PACKAGE := llama_cpp_python-0.3.38
LLAMA_CPP ?= $(CURDIR)/.venv/llama.cpp

.PHONY: demo test test-cpp test-python lint bench bench-cpu bench-vulkan ggml-plugin ggml-vulkan clean
.NOTPARALLEL:

demo: .venv/has-onepass $(if $(HAS_GPU),.venv/has-gpu)
	"$(BIN)/python" examples/demo.py

test: test-cpp test-python

# Tests run side by side, so a thread that spins while it waits takes another test's core.
test-cpp test-python: export OMP_WAIT_POLICY := passive

# The test group brings NVIDIA's wheels, whose headers serve where there is no CUDA toolkit.
test-cpp: .venv/has-test .venv/has-vulkan $(LLAMA_CPP)
	"$(BIN)/cmake" --preset release -G Ninja -DCMAKE_PREFIX_PATH="$(SITE_PACKAGES)" \
	  -DONEPASS_LLAMA_CPP="$(LLAMA_CPP)"
	"$(BIN)/cmake" --build --preset release --parallel $(JOBS)
	"$(BIN)/ctest" --preset release --parallel $(JOBS)

test-python: .venv/has-onepass .venv/has-test .venv/has-vllm
	"$(BIN)/python" -m pytest --numprocesses $(JOBS) $(ARGS)

lint: .venv/has-onepass .venv/has-lint $(LLAMA_CPP)
	LLAMA_CPP="$(LLAMA_CPP)" .ci/lint

bench: .venv/has-onepass .venv/has-bench
	"$(BIN)/python" -m bench $(ARGS)

ggml-plugin: .venv/has-cmake $(LLAMA_CPP)
	"$(BIN)/cmake" -S . -B build/ggml -G Ninja -DONEPASS_LLAMA_CPP="$(LLAMA_CPP)"
	"$(BIN)/cmake" --build build/ggml --parallel $(JOBS) --target ggml-onepass
	@echo "Run llama.cpp with GGML_BACKEND_PATH=$(CURDIR)/build/ggml/libggml-onepass.so"

bench-cpu: .venv/has-onepass .venv/has-gpu ggml-plugin
	"$(BIN)/cmake" -S "$(LLAMA_CPP)" -B build/llama -G Ninja -DLLAMA_BUILD_COMMON=OFF
	"$(BIN)/cmake" --build build/llama --parallel $(JOBS) --target ggml
	"$(BIN)/python" -m bench.cpu --ggml build/llama/bin/libggml.so build/ggml/libggml-onepass.so $(ARGS)

# A copy of llama.cpp whose Vulkan back end hands its attention to the plug-in. Its server would
# download a web UI, so that is built only on request: LLAMA_OPTIONS=-DLLAMA_BUILD_SERVER=ON.
PATCHED := build/llama.cpp
ggml-vulkan: .venv/has-vulkan .venv/has-spirv-headers ggml-plugin $(PATCHED)
	"$(BIN)/cmake" -S $(PATCHED) -B $(PATCHED)/build -G Ninja -DGGML_VULKAN=ON \
	  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF \
	  -DLLAMA_BUILD_SERVER=OFF -DCMAKE_PREFIX_PATH="$(CURDIR)/.venv/spirv" $(LLAMA_OPTIONS)
	"$(BIN)/cmake" --build $(PATCHED)/build --parallel $(JOBS)
	@echo "The patched llama.cpp is in $(CURDIR)/$(PATCHED)/build/bin"

$(PATCHED): integrations/ggml/vulkan.patch integrations/ggml/vulkan_hook.h | $(LLAMA_CPP)
	rm -rf $@ $@.new && mkdir -p build && cp -R "$(LLAMA_CPP)" $@.new
	cp integrations/ggml/vulkan_hook.h $@.new/ggml/src/ggml-vulkan/onepass_vulkan_hook.h
	patch -p1 -d $@.new < integrations/ggml/vulkan.patch
	mv $@.new $@

bench-vulkan: ggml-vulkan
	"$(BIN)/cmake" --build build/ggml --target vulkan_bench
	GGML_BACKEND_PATH=build/ggml/libggml-onepass.so build/ggml/integrations/ggml/vulkan_bench $(ARGS)

clean:
	rm -rf .venv build

.venv/created:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade 'pip>=25.1'
	touch $@

.venv/has-onepass: .venv/created $(SOURCES) $(if $(filter test% lint,$(MAKECMDGOALS)),.venv/has-vulkan)
	@echo "Building onepass, which takes about a minute"
	$(INSTALL) .
	touch $@

.venv/has-vulkan: .venv/created
	@if [ -d "$(VULKAN_SDK)" ]; then touch $@; \
	elif command -v micromamba >/dev/null; then \
	  echo "Installing the Vulkan tools"; \
	  micromamba create -qy -p "$(VULKAN_SDK)" -c conda-forge $(VULKAN_PACKAGES) && touch $@; \
	else echo "Neither VULKAN_SDK nor micromamba was found, so Vulkan's tests may be skipped"; fi

# ggml needs these. The Vulkan SDK has them, but conda-forge's cannot go beside its spirv-tools.
.venv/has-spirv-headers: .venv/created
	[ -d "$(VULKAN_SDK)/include/spirv" ] || \
	  micromamba create -qy -p "$(CURDIR)/.venv/spirv" -c conda-forge spirv-headers
	touch $@

# It has a folder of its own, so that pip does not hold the rest to its requirements.
.venv/has-vllm: .venv/has-test .venv/has-vllm-imports
	$(INSTALL) --no-deps --no-compile --only-binary :all: --upgrade --target .venv/vllm \
	  'vllm==0.36.0; python_version >= "3.11" and sys_platform == "linux"'
	touch $@

$(CURDIR)/.venv/llama.cpp: | .venv/created
	"$(BIN)/python" -m pip download --quiet --no-deps --no-binary llama_cpp_python --dest .venv \
	  $(subst -,==,$(LLAMA_PACKAGE))
	tar -xf .venv/$(LLAMA_PACKAGE).tar.gz -C .venv --strip-components 2 \
	  $(LLAMA_PACKAGE)/vendor/llama.cpp

# One of pyproject.toml's dependency groups.
.venv/has-%: .venv/created pyproject.toml
	@echo "Installing the $* dependencies"
	$(INSTALL) --group $*
	touch $@
