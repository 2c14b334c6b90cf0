PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-first-lane test-second-lane quick lint

demo: .venv/installed
	$(BIN)/python -m nemo_kd.train

# In two lanes of about equal length, as most tests keep only one core busy. All that need Slurm are in one.
SECOND_LANE := tests/checkpoints tests/data tests/docs tests/generation tests/launching tests/released
CHOSEN := not exhaustive
test: .venv/installed .venv-transformers5/installed
	$(MAKE) --jobs=2 --keep-going --output-sync test-first-lane test-second-lane

test-all:
	$(MAKE) test CHOSEN=

test-first-lane: .venv/installed
	$(BIN)/pytest -m '$(CHOSEN)' $(addprefix --ignore=,$(SECOND_LANE))

test-second-lane: .venv-25.11/installed .venv-transformers5/installed
	$(BIN)/pytest -p no:cacheprovider -m '$(CHOSEN)' $(SECOND_LANE)
	.venv-25.11/bin/python -m pytest -p no:cacheprovider -m container

# Without ranks, NeMo, compiling or downloads.
quick: .venv/installed
	$(BIN)/pytest -m "not stack and not slow and not hub and not slurm"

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

# Other releases in front of .venv's packages: those of NVIDIA's container, and transformers 5.
.venv-25.11/installed: .ci/nemo-25.11.txt
.venv-transformers5/installed: .ci/transformers-5.txt
.venv-25.11/installed .venv-transformers5/installed: .venv/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --requirement $(filter .ci/%,$^)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/*/site-packages)/base.pth"
	touch $@
