PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test docs bench image-test install

demo: install
	$(BIN)/verdictmri demo demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal

docs: install
	$(BIN)/python scripts/describe_commands.py

image-test:
	scripts/image-test.sh $(BUILD_FLAGS)

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
