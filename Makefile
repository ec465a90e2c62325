PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick test-oldest lint docs peers

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fewpixels demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

# The tests again, with every dependency at the lower bound in pyproject.toml.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > .venv-oldest/floors.txt
	.venv-oldest/bin/python -m pip install --quiet --constraint .venv-oldest/floors.txt --editable ".[test]"
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, into site/. A broken link, anchor or docstring is an error.
docs: install
	$(BIN)/mkdocs build --strict

# For benchmarks/peers.py. Their own requirements pin old packages and a dashboard, which it does not need.
peers: install
	$(BIN)/python -m pip install --quiet --no-deps adv-lib==0.2.8 foolbox==3.3.4 torchattacks==3.5.1
	$(BIN)/python -m pip install --quiet eagerpy GitPython requests tqdm
