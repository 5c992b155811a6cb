PYTHON ?= python3
VENV ?= .venv
# Extra requirements for pip, such as exact releases: make test STACK="torch==2.11.0 megatron-core==0.16.1"
STACK ?=
GPUS ?= 2

BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
NATIVE := $(shell find csrc -type f -not -name '*.pyc') setup.py pyproject.toml

.PHONY: demo test lint test-trainer test-install gpu-check gpu-check-cpu nccl-check paper-tables paper-tables-measured

demo: $(VENV)/installed
	$(BIN)/fp8lm demo

test: lint
	$(PYTEST)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The tests that reach megatron-core, for trying another release of it.
test-trainer: $(VENV)/installed-test
	$(PYTEST) tests/released $(addprefix tests/fp8lm/,checkpoint convert data experts inference model parallel planning sft training)

test-install: $(VENV)/installed-dev
	tests/install.sh $(BIN)/python

# The GPU checks use a Python that already has a CUDA build of PyTorch, and install nothing into it.
# WHEELS is a folder with what that Python lacks, such as megatron-core. See docs/gpu.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(WHEELS),--wheels "$(WHEELS)") $(FLAGS)

gpu-check-cpu: $(VENV)/installed-test
	$(BIN)/python -m benchmarks.gpu_check --cpu --output runs/gpu-check-cpu.json

nccl-check:
	$(PYTHON) -m torch.distributed.run --standalone --nproc-per-node $(GPUS) -m benchmarks.communication.nccl_check $(FLAGS)

paper-tables: $(VENV)/installed-plots
	$(BIN)/python -m benchmarks.paper_tables

# On a SLURM cluster: make paper-tables-measured SBATCH='--partition gpu'
paper-tables-measured: $(VENV)/installed
	$(BIN)/python -m benchmarks.paper_tables --submit --keep-projections --sbatch="$(SBATCH)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -q $(STACK) -e .
	touch $@

$(VENV)/installed-%: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -q $(STACK) -e '.[$*]'
	touch $@ $(VENV)/installed
