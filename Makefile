# `make test`, `make quick`, `make docs` and `make demo` each create .venv and install what they need.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Unlike pip, this uses every core. Packages ship a few files that are not valid Python.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
# Reordering would leave the files with a few slow tests for last, on one core.
PYTEST := pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
OLDEST_TRITON := 3.6.0
# Its checkpointing would bring 35 more packages, which no test uses.
FLAX := flax optax treescope
# The core, and the kernels that try for a wrong verdict.
QUICK := tests/core tests/released tests/verdicts/test_wrong_kernels.py tests/verdicts/test_deliberate_refusals.py
# What meets our dependencies: the command line, stored files, the server, reports, Hypothesis and LLVM.
SMOKE := tests/cli/test_mishaps.py tests/cli/test_failures.py tests/released tests/core/project tests/core/plugin \
	tests/core/base/test_settings.py tests/core/base/test_imports.py tests/core/inputs/test_mapping.py \
	tests/core/oracle/test_severity.py tests/core/fuzz/test_hypothesis.py tests/serve/test_collecting.py \
	tests/report/test_signatures.py tests/pytest_plugin tests/numa/test_statistics.py tests/device/test_blame.py
# One thread each: the tests run in parallel, and their arrays are small.
export OMP_NUM_THREADS ?= 1
export OPENBLAS_NUM_THREADS ?= 1

# Many tests start a process, which would otherwise compile the project again.
unexport PYTHONDONTWRITEBYTECODE

TOOLS := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/build/tools/bin

.PHONY: system-tools demo test quick lint docs pytest pytest-oldest-triton pytest-lowest

demo: .venv/demo.stamp
	@PATH="$(TOOLS)" sh examples/demo.sh

# The installs are independent, and mostly wait for downloads.
# Lint and the manual use one core, and yield it: they run while tests wait for a timeout or a server.
test:
	$(MAKE) -j2 .venv/dev.stamp build/numa/vmlinuz system-tools .venv/triton-$(OLDEST_TRITON) .venv/lowest.txt
	nice -n 19 $(MAKE) lint docs >build/lint.log 2>&1 & lint=$$!; \
		$(MAKE) pytest pytest-oldest-triton pytest-lowest; tests=$$?; \
		wait $$lint; linted=$$?; cat build/lint.log; exit $$((tests || linted))

quick: lint
	PATH="$(TOOLS)" $(PYTEST) $(QUICK)

system-tools:
	.ci/system-tools

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/mkdocs build --strict

pytest: .venv/dev.stamp build/numa/vmlinuz
	PATH="$(TOOLS)" $(PYTEST)

pytest-oldest-triton: .venv/dev.stamp .venv/triton-$(OLDEST_TRITON)
	PATH="$(TOOLS)" PYTHONPATH="$(CURDIR)/.venv/triton-$(OLDEST_TRITON)" \
		$(PYTEST) -m emulator tests/triton tests/device

pytest-lowest: .venv/dev.stamp .venv/lowest.txt
	PATH="$(TOOLS)" PYTHONPATH="$(CURDIR)/.venv/lowest" LOWEST_VERSIONS=1 python -P -m $(PYTEST) $(SMOKE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[triton,cuda]'
	@$(COMPILE)
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) -c constraints.txt -e '.[dev]'
	$(PIP) -c constraints.txt --no-deps $(FLAX)
	@$(COMPILE)
	@touch $@

.venv/triton-$(OLDEST_TRITON): | $(BIN)/python
	$(PIP) --no-deps --target $@ triton==$(OLDEST_TRITON)

.venv/lowest.txt: pyproject.toml .ci/floors.py | $(BIN)/python
	rm -rf .venv/lowest
	$(BIN)/python .ci/floors.py >$@.new
	$(PIP) --no-warn-conflicts --target .venv/lowest -r $@.new
	@mv $@.new $@

build/numa/vmlinuz: | system-tools
	tests/numa/fetch_kernel.sh
