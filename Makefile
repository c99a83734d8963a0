# Every target but gpu-check sets up .venv by itself. Pass options with ARGS="...".
PYTHON ?= python3
CUDA ?= cu13
BIN := .venv/bin
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1

# A stamp for each set of extras, which a change to pyproject.toml makes stale.
TEST_SETUP := .venv/.installed-test$(if $(filter cu12,$(CUDA)),-cu12),$(CUDA)
BENCH_SETUP := .venv/.installed-$(CUDA)

.PHONY: test lint sweep bench gpu-check gpu-rehearsal

test: $(TEST_SETUP)
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(TEST_SETUP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(TEST_SETUP)
	$(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist worksteal -m sweep $(ARGS)

# The pages of bench/results have peers that only the test extra installs.
bench: $(if $(filter --page%,$(ARGS)),$(TEST_SETUP),$(BENCH_SETUP))
	env -u OPENBLAS_CORETYPE $(BIN)/python -m nbops bench $(ARGS)

# Installs nothing, for a machine that has the dependencies and no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m nbops.benchmark.gpu_check $(ARGS)

gpu-rehearsal: $(TEST_SETUP)
	$(BIN)/python -m nbops.benchmark.gpu_check --rehearse --arch sm_80 --out build/sm_80.json $(ARGS)
	$(BIN)/python -m nbops.benchmark.gpu_check --rehearse --arch sm_90 --out build/sm_90.json $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable '.[$*]'
	touch '$@'
