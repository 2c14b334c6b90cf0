PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/installed
	$(BIN)/python -m nemo_kd.train

test: .venv/installed
	$(BIN)/pytest

# Without ranks, NeMo or downloads.
quick: .venv/installed
	$(BIN)/pytest -m "not stack and not hub and not slurm"

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
