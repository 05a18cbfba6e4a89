# dipy, which the tests need, has no build for a later Python than this file names.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
# dmri-amico has none for a later one than this.
PEERS_PYTHON ?= python3.13
BIN := .venv/bin

.PHONY: demo test docs bench image-test install

demo: install
	$(BIN)/verdictmri demo demo

# Idle threads must sleep, or those of one pytest worker take the core of the other.
test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q verdictmri
	OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --numprocesses 2 --dist worksteal

docs: install
	$(BIN)/python scripts/describe_commands.py

bench: install .venv/peers/installed
	$(BIN)/python benchmarks/fitters.py
	$(BIN)/python benchmarks/peers.py .venv/peers/bin/python
	$(BIN)/python benchmarks/model_files.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/cohort.py

# The peers have licences that this project must not depend on.
.venv/peers/installed: benchmarks/peers.txt
	$(PEERS_PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet --disable-pip-version-check --requirement benchmarks/peers.txt
	touch $@

image-test:
	scripts/image-test.sh $(BUILD_FLAGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
