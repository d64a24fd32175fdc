PYTHON ?= python3
BIN := .venv/bin

# `make gpu` installs nothing. It takes the PYTHON that is given, else the checkout's environment if there is one.
READY_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))

.PHONY: demo test lint gpu

demo: .venv/.product
	$(BIN)/python train.py

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev .linked/boxwright
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd .linked && ../$(BIN)/lint-imports ../pyproject.toml --no-cache
	cd .linked && ../$(BIN)/mypy --config-file ../pyproject.toml

gpu:
	$(READY_PYTHON) benchmarks/gpu.py $(if $(DEVICE),--device $(DEVICE)) $(if $(STAGE),--stage $(STAGE)) $(if $(PEER),--peer "$(PEER)")

# The source under its package name, for tools that read imports without running them.
.linked/boxwright:
	mkdir -p $@
	for name in __main__.py train.py val.py detect.py export.py models utils; do ln -s ../../$$name $@/$$name; done
	touch $@/__init__.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: requirements.txt | $(BIN)/python
	$(BIN)/pip install -r requirements.txt
	touch $@

# With its dependencies, albumentations would write a second OpenCV over ours.
.venv/.dev: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/pip install --no-deps albumentations==2.0.8 albucore==0.0.24
	touch $@
