VERSION := $(shell cat .python-version)
PYTHON ?= $(shell uv python find --system $(VERSION) 2>/dev/null || echo python$(VERSION))
BIN := .venv/bin

.PHONY: demo test

demo: .venv/installed
	$(BIN)/python train.py

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python -m compileall -q cite  # once, and not in each process that the tests start
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.venv/pyvenv.cfg: .python-version
	@"$(PYTHON)" -c "" 2>/dev/null || { \
		echo "Python $(VERSION) was not found. Install it from python.org, or with"; \
		echo "'uv python install $(VERSION)' or 'pyenv install $(VERSION)', or name one: make PYTHON=PATH."; \
		echo "On a newer Python, 'pip install .' works too: see docs/install.md."; \
		exit 1; } >&2
	"$(PYTHON)" -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install -e ".[heic]"
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/installed
