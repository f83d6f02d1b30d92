PYTHON ?= python3
# The folder of public data sets that studies, benchmarks and some tests read.
DATA ?= ../shared/data
export SUBLACE_DATA := $(DATA)
# One thread a worker. Files keep their order, so that no slow one is left for the end.
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
test test-lowest: export OMP_NUM_THREADS := 1

.PHONY: demo test lint test-lowest bench studies sweep docs

demo: .venv/.installed
	.venv/bin/sublace demo

test: .venv/.installed-test
	.venv/bin/python -m compileall -q src
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint docs
	.venv/bin/$(PYTEST)

lint: .venv/.installed-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/$(PYTEST) $(ARGS)

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

# QUICK=1 takes a few minutes, and leaves out laplace-torch and its large environment.
STUDIES := $(if $(filter-out 0,$(QUICK)),.venv,.venv-bench)
studies: $(STUDIES)/.installed$(if $(filter .venv,$(STUDIES)),-studies)
	$(STUDIES)/bin/python -m studies $(ARGS)

sweep: .venv/.installed-test
	.venv/bin/python -m sweep $(ARGS)

docs: .venv/.installed-test
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build --strict

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-test: .venv/.installed
	.venv/bin/pip install --quiet -c constraints.txt -e '.[test]'
	touch $@

.venv/.installed-studies: .venv/.installed-test
	.venv/bin/pip install --quiet -c constraints.txt -e '.[studies]'
	touch $@

# The lowest release that pyproject.toml admits of each dependency, with those of mcmc and gp.
# Everything else is the newest that installs beside them.
.venv-lowest/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet uv
	.venv-lowest/bin/uv pip compile --quiet --python .venv-lowest pyproject.toml \
		--extra mcmc --extra gp --no-deps --resolution lowest-direct -o .venv-lowest/lowest.txt
	.venv-lowest/bin/uv pip install --quiet --python .venv-lowest -c .venv-lowest/lowest.txt -e '.[test]'
	touch $@

# laplace-torch needs a torchvision that matches its torch, hence a second environment.
.venv-bench/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet -r benchmarks/requirements.txt -e '.[mcmc,botorch,studies]'
	touch $@
