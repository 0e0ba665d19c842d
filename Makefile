# Each target does its own set-up, into .venv and build. It needs a C++ compiler and Python.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/python" -m pip install --quiet
SITE_PACKAGES = $$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
export PATH := $(BIN):$(PATH)

SOURCES := pyproject.toml CMakeLists.txt \
           $(shell find cmake include python src -type f -not -name '*.pyc')
# PyTorch holds the demo's arrays on a GPU. Without a GPU, the demo spares you its download.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0')

.PHONY: demo test test-cpp test-python lint bench clean
.NOTPARALLEL:

demo: .venv/has-onepass $(if $(HAS_GPU),.venv/has-gpu)
	"$(BIN)/python" examples/demo.py

test: test-cpp test-python

# The test group brings NVIDIA's wheels, whose headers serve where there is no CUDA toolkit.
test-cpp: .venv/has-test
	"$(BIN)/cmake" --preset release -G Ninja -DCMAKE_PREFIX_PATH="$(SITE_PACKAGES)"
	"$(BIN)/cmake" --build --preset release --parallel $(JOBS)
	"$(BIN)/ctest" --preset release --parallel $(JOBS)

test-python: .venv/has-onepass .venv/has-test .venv/has-vllm
	"$(BIN)/python" -m pytest $(ARGS)

lint: .venv/has-onepass .venv/has-lint
	.ci/lint

bench: .venv/has-onepass .venv/has-bench
	"$(BIN)/python" -m bench $(ARGS)

clean:
	rm -rf .venv build

.venv/created:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade 'pip>=25.1'
	touch $@

.venv/has-onepass: .venv/created $(SOURCES)
	@echo "Building onepass, which takes about a minute"
	$(INSTALL) .
	touch $@

# It has a folder of its own, so that pip does not hold the rest to its requirements.
.venv/has-vllm: .venv/has-test .venv/has-vllm-imports
	$(INSTALL) --no-deps --no-compile --only-binary :all: --upgrade --target .venv/vllm \
	  'vllm==0.36.0; python_version >= "3.11" and sys_platform == "linux"'
	touch $@

# One of pyproject.toml's dependency groups.
.venv/has-%: .venv/created pyproject.toml
	@echo "Installing the $* dependencies"
	$(INSTALL) --group $*
	touch $@
