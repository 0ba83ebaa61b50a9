# Every target sets up its own virtual environment, one for each torch version.
TORCH ?= 2.13.0
PYTHON ?= python3
JOBS ?= 2
CALLS ?= 1000000
SANITIZED_CALLS ?= 100000
venv_for = .venv-$(notdir $(PYTHON))-torch$(1)
VENV ?= $(call venv_for,$(firstword $(TORCH)))
BIN := $(VENV)/bin
CONDA ?= $(notdir $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) micromamba))
CONDA_TORCH ?= 2.14.1
CONDA_ENV := $(CURDIR)/.venv-conda-torch$(CONDA_TORCH)
NATIVE_SOURCES := $(shell find csrc -name '*.h' -o -name '*.c' -o -name '*.cpp')
# torchvision does not load beside the CPU build of torch that the other tests use.
VISION := $(if $(filter 2.16.%,$(TORCH)),torchvision==0.29.2)
EXTENSION_SOURCES := pyproject.toml setup.py build_ffi.py csrc/torchshim.h $(wildcard csrc/bridge/*)

.PHONY: test packages demo conda-demo wheel bench soak sanitize lint format

# pip leaves the bytecode to Python, which compiles only the modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

# A file's tests stay in one process, so that its fixtures are made once.
IN_PARALLEL = -n $(JOBS) --dist loadfile

# OpenMP's idle threads would spin on a core that another process needs.
test: $(VENV)/test
	OMP_WAIT_POLICY=passive $(BIN)/pytest $(IN_PARALLEL) $(ARGS)

packages: $(VENV)/test
	$(BIN)/pytest tests/compat/check_packages.py $(ARGS)

demo: $(VENV)/demo
	$(BIN)/torchshim build
	$(BIN)/python examples/digits/demo.py $(ARGS)

# Once with conda's compiler and once with the system's. Each has its own cache.
conda-demo: $(CONDA_ENV)/demo
	$(call demo_in_conda,$(CONDA_ENV)/bin/c++,conda)
	$(call demo_in_conda,/usr/bin/c++,system)

demo_in_conda = export CXX=$(1) TORCHSHIM_CACHE_DIR=$(CONDA_ENV)/shim-of-$(2) PATH="$(CONDA_ENV)/bin:$$PATH"; \
	torchshim build && torchshim info && python examples/digits/demo.py

wheel:
	set -e; for version in $(TORCH); do $(MAKE) -s $(call venv_for,$$version)/wheel TORCH=$$version; done
	$(BIN)/python tools/build_wheel.py $(foreach version,$(TORCH),$(call venv_for,$(version))/bin/python)

bench: $(VENV)/bench
	$(BIN)/torchshim build
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/test
	TORCHSHIM_SOAK_CALLS=$(CALLS) $(BIN)/pytest -s -p no:logging -o faulthandler_timeout=3600 -k 'test_soak or test_fuzzed' tests/misuse

# Python is not instrumented, so the sanitizer's runtime must be loaded first, and the C++ runtime
# with it. Leaks are left to the tests that count handles and memory.
sanitize: export TORCHSHIM_CXXFLAGS = -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -O1 -g1
sanitize: $(VENV)/test
	$(BIN)/torchshim build
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:use_sigaltstack=0 \
	TORCHSHIM_SOAK_CALLS=$(SANITIZED_CALLS) OMP_WAIT_POLICY=passive \
	$(BIN)/pytest $(IN_PARALLEL) -m 'not slow and not memory' $(ARGS)

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/python tools/check_native_warnings.py

format: $(VENV)/lint
	$(BIN)/python tools/generate_stub.py
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these marks an extra from pyproject.toml as installed.
$(addprefix $(VENV)/,test lint bench demo wheel): $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) $(if $(filter %/test %/bench,$@),$(VISION)) --editable '.[$(notdir $@)]'
	touch $@

$(CONDA_ENV)/bin/python:
	$(CONDA) create --yes --quiet --prefix $(CONDA_ENV) --override-channels --channel conda-forge \
	  'pytorch=$(CONDA_TORCH)=cpu*' cxx-compiler pip scikit-learn

$(CONDA_ENV)/demo: $(EXTENSION_SOURCES) | $(CONDA_ENV)/bin/python
	PATH="$(CONDA_ENV)/bin:$$PATH" python -m pip install --quiet --editable .
	touch $@
