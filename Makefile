PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-exhaustive lint test-slow test-gpu test-arm test-installs bench

# `make demo DATA=folder` trains on MNIST in place of the digits.
demo: .venv/.demo
	$(BIN)/python examples/demo.py $(DATA)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --part quick

test-exhaustive: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --part exhaustive

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: .venv/.dev
	$(BIN)/pytest --slow -m slow

test-gpu: .venv/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	$(BIN)/pytest --gpu -n auto

test-arm: .venv/.dev
	$(BIN)/python tests/on_arm.py

test-installs: .venv/.dev
	$(BIN)/python tests/installs.py

bench: .venv/.dev
	$(BIN)/steprule bench --suite all

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable . --group demo
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[compare]" --group dev
	touch $@
