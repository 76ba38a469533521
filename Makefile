PYTHON ?= python$(shell cat .python-version)
PROFILE ?= laptop
CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)
# Inside the environment of environment.yml, pass VENV="$CONDA_PREFIX".
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(if $(filter .venv,$(VENV)),.venv/ready)
INSTALLED = $(READY:ready=installed)
# uv is several times faster, but ignores pip's configuration, such as a private index.
INSTALLER ?= pip
INSTALL_pip = .venv/bin/pip install
INSTALL_uv = .venv/bin/pip install --quiet uv && .venv/bin/uv pip install --python .venv

.PHONY: study reference site test lint pytest test-slow answers lab bench publish lock .venv .peers

study: $(READY)
	$(BIN)/opengf study --profile $(PROFILE)

# The published run: PDAL's filters enter as outside programs, with the tuned settings of ours.
PDAL = $(BIN)/python tools/classify_with_pdal.py --pdal .peers/bin/pdal runs/exported
reference: $(READY) .peers/ready
	rm -rf runs/exported runs/pdal_smrf runs/pdal_pmf
	$(BIN)/opengf export --profile reference -o runs/exported
	$(PDAL) runs/pdal_smrf --filter smrf --set cell=1 slope=0.15 slope_scale=0.75 threshold=0.25 window=100
	$(PDAL) runs/pdal_pmf --filter pmf --set cell=1 initial_distance=0.5 max_distance=2.5 slope=1 window=17
	$(BIN)/opengf study --profile reference -p predictions '{"PDAL SMRF": "runs/pdal_smrf", "PDAL PMF": "runs/pdal_pmf"}'

site: $(INSTALLED)
	$(BIN)/python -m opengf_lib.study.site

test: $(INSTALLED)
	$(MAKE) --jobs 2 --no-print-directory lint pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

pytest: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-slow: $(READY)
	$(BIN)/pytest -m slow

answers: $(READY)
	$(BIN)/python tests/answers.py

# The project is the server's root, so that the notebooks' links to docs/ and opengf_lib/ resolve.
lab: $(READY)
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks

bench: $(READY) .peers/ready
	$(BIN)/python benchmarks/bench.py

publish: $(READY)
	$(BIN)/python -m opengf_lib.study.publish

lock: $(READY)
	$(BIN)/pip freeze --exclude-editable --exclude uv | sed 's/+cpu$$//' > requirements.lock

.venv: .venv/ready
.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(INSTALL_$(INSTALLER)) --quiet $(PIP_OPTIONS) --constraint requirements.lock --editable ".[dev]"
	touch $@
.venv/ready: .venv/installed
	@echo "Compiling the default method"
	.venv/bin/python -m opengf_lib.survey.precompile
	touch $@

.peers: .peers/ready
.peers/ready: benchmarks/peers.yml
	rm -rf .peers
	$(CONDA) env create --quiet --yes --prefix "$(CURDIR)/.peers" --file benchmarks/peers.yml
	touch $@
