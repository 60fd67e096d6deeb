PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SNAKEFILES := Snakefile workflow/Snakefile workflow/rules

.PHONY: run setup test collect lint format slow bench quality serving dynamic kernels balance growth memory merge opinfo zoo domains torchbench h100 slurm conda oldest-snakemake environments docs lock

run: $(INSTALLED)  ## Tune, check and time the models in config.yaml
	$(BIN)/snakemake --cores 8 $(ARGS)

setup: $(INSTALLED)  ## Create .venv from the pinned versions, with every extra

# Byte-compiling every installed module takes longer than installing, and the tests import few.
test: export PIP_COMPILE = 0
test: export PYTHONDONTWRITEBYTECODE =
test: $(INSTALLED)  ## Everything that CI runs
	$(MAKE) --jobs 2 --output-sync --no-print-directory lint collect
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# This compiles what the tests import once, while lint runs. Else each worker would, at the same time.
collect: $(INSTALLED)
	$(BIN)/pytest --collect-only -qq

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/snakefmt --check $(SNAKEFILES)
	$(BIN)/snakemake --lint
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/snakefmt $(SNAKEFILES)

slow: $(INSTALLED)  ## The tests that take too long for CI
	$(BIN)/pytest -m slow $(ARGS)

bench: $(INSTALLED)  ## Six models in three precisions against every peer, from an empty database
	$(BIN)/python -P benchmarks/bench.py $(ARGS)

quality: $(INSTALLED)  ## What three pretrained models keep of their scores in int8, on DATA=DIR
	$(BIN)/python -P benchmarks/quality.py $(or $(DATA),$(error set DATA=DIR; see docs/accuracy.md)) $(ARGS)

serving: $(INSTALLED)  ## Calls beside torch, and the start of a new serving environment
	$(BIN)/snakemake --cores 8 --configfile benchmarks/serving.yaml
	$(BIN)/python -P benchmarks/serving.py $(ARGS)
	$(BIN)/python -P benchmarks/cold_start.py

dynamic: $(INSTALLED)  ## A dynamic bundle against static ones and ONNX Runtime
	$(BIN)/snakemake --cores 8 --configfile benchmarks/dynamic.yaml
	$(BIN)/python -P benchmarks/dynamic.py $(ARGS)

kernels: $(INSTALLED)  ## Single kernels against the FMA peak, and the cost of a launch
	$(BIN)/python -P benchmarks/kernels.py $(ARGS)

balance: $(INSTALLED)  ## How evenly the six models' work falls to 16 and 64 threads, by counting
	$(BIN)/python -P benchmarks/balance.py $(ARGS)

growth: $(INSTALLED)  ## How the time to compile grows with the graph
	$(BIN)/python -P benchmarks/growth.py

memory: $(INSTALLED)  ## A bundle's memory beside ONNX Runtime's
	$(BIN)/python -P benchmarks/memory.py $(ARGS)

merge: $(INSTALLED)  ## Time and memory of merging 100,000 records, made from `make run`'s
	$(BIN)/python -P benchmarks/merge.py results/database/host

opinfo: $(INSTALLED)  ## The importer against PyTorch's OpInfo samples
	$(BIN)/python tests/importer/opinfo.py $(ARGS)

zoo: $(INSTALLED)  ## Forty models of different families, from default schedules
	$(BIN)/snakemake --cores 8 --configfile benchmarks/zoo.yaml $(ARGS)

domains: $(INSTALLED)  ## Seven models from six fields, against ONNX Runtime and OpenVINO
	$(BIN)/snakemake --cores 8 --configfile benchmarks/domains.yaml $(ARGS)

torchbench: $(INSTALLED)  ## Eight models of the pytorch/benchmark checkout in TORCHBENCH=DIR
	$(BIN)/snakemake --cores 8 --configfile benchmarks/torchbench.yaml $(ARGS) \
		--config torchbench_dir="$(TORCHBENCH)"

h100: $(INSTALLED)  ## Build two small models for an H100, without one, and pack them into dist/h100
	$(BIN)/tunemill run --configfile benchmarks/h100.yaml $(ARGS)
	$(BIN)/tunemill pack dist/h100 --results results/h100

slurm: $(INSTALLED)  ## The workflow on a one-node Slurm; as root
	tests/workflow/with_slurm.sh $(BIN)/pytest -m slurm $(ARGS)

conda: export SNAKEMAKE_CONDA_PREFIX ?= $(CURDIR)/.venv/conda
conda: $(INSTALLED)  ## The workflow with --sdm conda; needs conda 24.7.1 or later, and 15 GB
	@command -v conda >/dev/null || { echo "no conda on PATH; install Miniforge" >&2; exit 1; }
	$(BIN)/pytest -m conda $(ARGS)

oldest-snakemake: $(INSTALLED)  ## The workflow's tests on the oldest Snakemake that pyproject.toml allows
	grep -v '^snakemake==' envs/constraints.txt > .venv/oldest.txt
	$(BIN)/pip install --quiet --upgrade --constraint .venv/oldest.txt --target .venv/oldest \
		snakemake==$$(sed -n 's/.*"snakemake>=\([0-9.]*\).*/\1/p' pyproject.toml)
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest tests/workflow $(ARGS)

environments: $(INSTALLED)  ## Install beside the oldest torch, and on the Python in NEWEST_PYTHON
	$(BIN)/pytest -m slow tests/workflow/test_packaging.py -k install $(ARGS)

docs: $(INSTALLED)  ## Write the config's reference and schema from the typed models
	$(BIN)/python -P docs/write_config.py

lock: $(INSTALLED)  ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable > envs/constraints.txt

$(INSTALLED): pyproject.toml envs/constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tunemill needs Python 3.11 or later; run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@# pip uses one core, so several share the pins. The last one checks them and adds tunemill.
	xargs -P 0 -n 40 $(BIN)/pip install --quiet --no-deps < envs/constraints.txt
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[all,dev]'
	touch $@
