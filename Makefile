PYTHON ?= python3
OLDEST_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/pip install --quiet $(PIP_ARGS)
PYTEST = $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo test test-all test-oldest lint bench gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/train.py fit --config examples/fp16.yaml --config examples/guard.yaml

test: $(VENV)/.dev
	$(PYTEST) -m "not (slow or pretrained or integration)" $(ARGS)

test-all: $(VENV)/.integration
	$(PYTEST) $(ARGS)

# pyenv finds an interpreter other than that of .python-version only through PYENV_VERSION.
test-oldest:
	PYENV_VERSION=3.12 $(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest PIP_ARGS="-c constraints-oldest.txt"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.integration
	$(BIN)/python benchmarks/overhead.py $(ARGS)
	$(BIN)/python benchmarks/resources.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/updates.py
	$(BIN)/python benchmarks/budget.py
	PYTHONPATH=. $(BIN)/python benchmarks/sharded.py

# It installs nothing, since a GPU's machine has its own torch, and may have no network.
gpu:
	$(PYTHON) -m tests.on_gpu $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[cli,tensorboard]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	touch $@

$(VENV)/.integration: pyproject.toml | $(BIN)/pip
	$(INSTALL) -e '.[dev,integration]'
	touch $@ $(VENV)/.dev
