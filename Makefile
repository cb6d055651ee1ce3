PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installs into the environment that holds the target. `make UV=uv` is quicker, if you have uv.
INSTALL = $(if $(UV),$(UV) pip install --python $(@D),$(@D)/bin/pip install --disable-pip-version-check) --quiet

# PyPI has TensorRT for PCs only. A Jetson uses JetPack's: make run ARGS="--device tx2 --fp16"
HAS_GPU := $(shell [ "$$(uname -m)" = x86_64 ] && nvidia-smi -L >/dev/null 2>&1 && echo yes)
# TensorRT's build for CUDA 13 needs driver 580.
CUDA = $(shell [ "$$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | head -1 | cut -d. -f1)" -ge 580 ] 2>/dev/null && echo 13 || echo 12)
ARGS ?= $(if $(HAS_GPU),--fp32 --fp16)
# Many tests wait for a device or a clock, so one more worker than there are cores keeps them all busy.
WORKERS = $(shell $(PYTHON) -c 'import os; print(len(os.sched_getaffinity(0)) + 1)' 2>/dev/null || echo auto)
OUT := runs/$(shell date +%Y%m%d-%H%M%S)

.PHONY: run quick test floors lint sample

# A failed cell still gets its report.
run: $(VENV)/base $(if $(HAS_GPU),$(VENV)/with-tensorrt-cu$(CUDA))
	$(BIN)/bench run --out $(OUT) $(ARGS); status=$$?; \
	if [ $$status -le 1 ]; then $(BIN)/bench report $(OUT) -o report.html || exit; fi; exit $$status

quick: $(VENV)/with-test
	$(BIN)/pytest -n auto -q -m 'not slow'

test: $(VENV)/with-dev
	$(BIN)/pytest -n $(WORKERS) --dist worksteal

# The tests that lean most on our libraries, with the oldest release of each that pyproject.toml allows.
# One is left out: it runs a graph meant for TensorRT on ONNX Runtime, whose old releases truncate fp16.
floors: $(VENV)-floors/base
	$(VENV)-floors/bin/pytest -n auto --dist worksteal -m 'not torch' -k 'not int8-typed' \
		tests/cli tests/data tests/inputs tests/precision tests/results \
		tests/check/test_unusual_nets.py tests/frontends/test_onnx.py tests/frontends/test_weights.py \
		tests/packages/test_extending.py tests/reporting/test_exports.py tests/workloads/test_fetch.py \
		tests/reporting/test_plots.py::test_long_and_awkward_names_stay_text_and_fit

$(VENV)-floors/base: pyproject.toml
	$(PYTHON) -m venv $(@D)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< > $(@D)/floors.txt
	$(INSTALL) --constraint $(@D)/floors.txt --editable '.[test]'
	touch $@

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# The quick builds in checks/ are there for their errors, not their speed, and trtexec/ repeats other cells.
sample: $(VENV)/base
	@$(BIN)/bench report $(filter-out %/checks %/trtexec,$(wildcard benchmarks/results/*/*)) -o docs/sample-report.html
	$(BIN)/bench plot benchmarks/choice --kind tradeoff -o docs/tradeoff.svg
	$(BIN)/bench schema > docs/result.schema.json

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@
