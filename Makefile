PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all quick lint

demo: .venv/installed
	$(BIN)/python -m nemo_kd.train

# Two parts run at a time, as most tests keep only one core busy, and a lane that is free takes the next part. The
# matrix is last, since its ranks use both cores once it is alone. All tests that need Slurm are in one part.
PARTS := test-launching test-training test-others test-gpu test-container test-matrix
LAUNCHING := tests/docs tests/launching tests/recipes tests/test_installing.py
TRAINING := tests/runs tests/training
MATRIX := tests/verification
CHOSEN := not exhaustive
PYTEST = $(BIN)/pytest -p no:cacheprovider -m 'not simulated_gpu and ($(CHOSEN))'
.PHONY: $(PARTS)

test: .venv/installed .venv-25.11/installed .venv-engine/installed
	@# Where PYTHONDONTWRITEBYTECODE is set, every rank of every test would compile the package again.
	$(BIN)/python -m compileall -q nemo_kd tests
	$(MAKE) --jobs=2 --keep-going --output-sync $(PARTS)

test-all: .venv-vllm/installed
	$(MAKE) test CHOSEN='exhaustive or not exhaustive'

test-launching: .venv/installed
	$(PYTEST) $(LAUNCHING)

test-training: .venv/installed .venv-25.11/installed
	$(PYTEST) $(TRAINING)

test-others: .venv/installed .venv-25.11/installed
	$(PYTEST) $(addprefix --ignore=,$(LAUNCHING) $(TRAINING) $(MATRIX))

# In one part, so that they share one import of NeMo with Transformer Engine.
test-gpu: .venv/installed .venv-engine/installed
	$(BIN)/pytest -p no:cacheprovider -m 'simulated_gpu and ($(CHOSEN))'

test-container: .venv-25.11/installed .venv-engine/installed
	.venv-25.11/bin/python -m pytest -p no:cacheprovider -m container

test-matrix: .venv/installed
	$(PYTEST) $(MATRIX)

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

# The releases of NVIDIA's container, such as transformers 4.57, in front of .venv's packages.
.venv-25.11/installed: .ci/nemo-25.11.txt .venv/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --requirement $<
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/*/site-packages)/base.pth"
	touch $@

# On no path but the simulated GPU's, since Megatron fails where it finds the engine without its libraries.
.venv-engine/installed: .ci/transformer-engine.txt .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) --requirement $<
	touch $@

# vLLM in front of .venv's packages, without those that it needs only for CUDA.
.venv-vllm/installed: .ci/vllm.txt .venv/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --no-deps --requirement $<
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/*/site-packages)/base.pth"
	touch $@
