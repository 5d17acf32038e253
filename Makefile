PYTHON ?= python3
PYTHON_3_12 ?= python3.12
JOBS ?= 3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock

# With COVERAGE=FILE, `make test` writes line coverage to FILE. SlipCover removes each probe after its first hit,
# which costs much less than tracing. The options are in pyproject.toml.
COVERAGE_RUNNER := $(if $(COVERAGE),-m slipcover --out $(COVERAGE))

.PHONY: demo test test-unit test-release lint format lock

demo: .venv/requirements.txt
	$(BIN)/python manage.py demo $(ARGS)

test: .venv/requirements-dev.txt
	$(BIN)/python $(COVERAGE_RUNNER) -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# Only files that contain the marker are collected, because importing the others takes longer than the tests.
test-unit: .venv/requirements-dev.txt
	@$(BIN)/python -m pytest -q -m unit $$(grep -rlF --include='test_*.py' --exclude-dir=node_modules mark.unit tests) $(ARGS)

# These tests create virtual environments, so they need a package index.
test-release: .venv/requirements-dev.txt
	$(BIN)/python -m pytest tests/release $(ARGS)

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/djlint templates --lint --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/requirements-dev.txt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/djlint templates --reformat --quiet || $(BIN)/djlint templates --check

# Existing pins are kept, unless ARGS has `--upgrade` or `--upgrade-package NAME`.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile requirements-dev.txt --output-file requirements.lock --universal --python-version 3.11 \
		--quiet --no-annotate --custom-compile-command "make lock" $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(PIP_INSTALL) uv

$(BIN)/postgres-mcp: tests/requirements-postgres-mcp.txt | $(BIN)/python
	$(PYTHON_3_12) -m venv --clear .venv/postgres-mcp
	.venv/postgres-mcp/bin/python -m pip install --quiet -r $<
	ln -sf ../postgres-mcp/bin/postgres-mcp $@

# A copy of each requirements file marks it as installed.
.venv/%.txt: %.txt requirements.txt requirements.lock | $(BIN)/python
	$(PIP_INSTALL) -r $<
	cp $< $@
