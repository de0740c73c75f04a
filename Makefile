# `make demo` and `make test` create .venv and install what they need.

PYTHON ?= python3
VENV ?= .venv
# The versions to develop against. The oldest supported: TORCH="torch==2.11.0 triton==3.6.0".
TORCH ?= torch==2.13.0
# NVIDIA's nvcc from PyPI. A CPU build of torch does not pin it, as the CUDA builds do.
NVCC ?= cuda-toolkit==13.0.*
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal
# Targets that share their source with another, and tests that start processes or run Inductor.
NOT_QUICK := sm_89 or triton-sm_80 or fp16 or test_check_command or test_backend_choice \
	or two_ranks or inductor or compiles_whole or test_random
# One specialisation for documents and one for trees, each run once and read as machine code.
ON_OLD_TRITON := sm_90 and (test_partial_tiles and True or test_random_trees \
	or tuned and 64-2 or a_trees_runs)
export PATH := $(abspath $(BIN)):$(PATH)
ifeq ($(shell uname),Linux)
OLD_TRITON := $(VENV)/triton-3.6
PINS := $(TORCH) "$(NVCC)"
else
PINS := $(TORCH)
endif

.PHONY: demo test test-quick test-slow lint extension gpu-report

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo $(if $(TEXT),"$(TEXT)")

# Triton's interpreter is chosen once for a process, so the contract suite runs once more for it.
# The oldest Triton rejects some code that the newest accepts, and emits different machine code.
test: $(VENV)/.dev $(OLD_TRITON) extension
	TRITON_INTERPRET=1 $(PYTEST) tests/contract
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) tests/contract tests/triton -k "$(ON_OLD_TRITON)"
	$(PYTEST)

# The contract suite on each kernel family, and the Python around the kernels.
test-quick: $(VENV)/.dev extension
	$(PYTEST) tests/contract tests/api tests/packing tests/compatibility \
		tests/hf/test_models.py tests/hf/test_refusals.py -k "not ($(NOT_QUICK))"

test-slow: $(VENV)/.dev $(OLD_TRITON) extension
	TRITON_INTERPRET=1 $(PYTEST) -m slow tests/contract
	PYTHONPATH=$(OLD_TRITON) $(PYTEST) -m "" tests/contract tests/triton -k "triton-sm or resources"
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files -z '*.cu' '*.cuh' '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror

# The archs of emulator/extension.py, so that nothing is compiled twice.
extension: $(VENV)/.demo
	@missing="$$($(BIN)/python -m tools.prerequisites nvcc g++)"; \
	if [ -n "$$missing" ]; then echo "The CUDA kernels are not built: $$missing."; \
	else PACKATTN_CUDA_ARCHS="$${PACKATTN_CUDA_ARCHS:-80,90}" $(BIN)/python -m packattn.backends.cuda.extension; fi

# Installs nothing, so that it runs with no network: it takes .venv if there is one, else $(PYTHON).
gpu-report:
	exec $(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_report \
		$(if $(OUT),--folder "$(OUT)") $(if $(DEADLINE),--deadline "$(DEADLINE)") $(ARGS)

$(VENV)/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH) "setuptools>=77"
	$(BIN)/pip install -q $(PINS) -e ".[cuda,interpreter]"
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install -q $(PINS) -e ".[dev]"
	touch $@

$(VENV)/triton-3.6: | $(VENV)/.demo
	$(BIN)/pip install -q --no-deps --target $@ triton==3.6.0
