# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
# KEEP_TORCH=1 uses the torch that PYTHON already has (a CUDA build, say) instead of the pinned one.
KEEP_TORCH ?=

BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*/*)
INSTALL := $(BIN)/python -m pip install --quiet $(if $(KEEP_TORCH),,--constraint constraints.txt)
BUILT := $(VENV)/.built$(if $(KEEP_TORCH),-own-torch)
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
OWN_PACKAGES := import os, torch; print(os.path.dirname(os.path.dirname(torch.__file__)))
VENV_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: demo test test-slow lint bench gpu-check clean

demo: $(BUILT)
	$(BIN)/gpm-fast demo

test: $(VENV)/.test
	$(PYTEST) -m 'not slow and not compiles' $(PYTEST_ARGS)

test-slow: $(VENV)/.test $(VENV)/extra
	$(PYTEST) -m 'slow or compiles' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(BUILT)
	$(BIN)/gpm-fast bench $(BENCH_ARGS)

# Uses PYTHON's own packages, and fetches nothing. It takes make's signals, and ends if make dies.
gpu-check:
	export GPU_CHECK_MAKE=$$PPID PYTHONPATH=bench$${PYTHONPATH:+:$$PYTHONPATH}; \
	exec $(PYTHON) -m gpu_check $(GPU_CHECK_ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info gpm_fast/_backends/*/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A path file, unlike --system-site-packages, also finds a torch that lives in another venv.
$(BUILT): $(SOURCES) | $(BIN)/python
	rm -f $(VENV)/.built* $(VENV)/lib/*/site-packages/own-torch.pth
ifneq ($(KEEP_TORCH),)
	$(PYTHON) -c '$(OWN_PACKAGES)' > "$$($(BIN)/python -c '$(VENV_PACKAGES)')/own-torch.pth"
endif
	GPM_FAST_REQUIRE_NATIVE=1 $(INSTALL) --editable '.[demo]'
	touch $@

# The oldest Triton that must compile the kernel, and the headers that state mma's fragment layouts.
$(VENV)/extra: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ 'nvidia-cutlass==4.2.*' "triton==3.6.*; sys_platform == 'linux'"

# The extras' own requirements, so that the kernels are not built again for each.
$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(BUILT)
	$(INSTALL) $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"])')
	touch $@
