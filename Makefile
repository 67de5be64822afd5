# Needs only make and Python 3.11 or later. Each target builds the environment it runs in.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.14
WORKERS ?= 5
VENV ?= .venv
PYTEST_OPTIONS = -n $(WORKERS) --dist worksteal -o tmp_path_retention_policy=failed
MATRIX_EXTRAS = all,psycopg2
MATRIX_TOOLS = alembic fastapi httpx hypothesis pytest pytest-django pytest-timeout pytest-xdist sqlmodel
DEMO_EXTRAS = postgres,rabbitmq,console

# $(call install,PYTHON,PIP ARGUMENTS) fills the environment whose stamp file is the target.
define install
	@$(1) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(1) is not a working Python 3.11 or later. CONTRIBUTING.md says how to choose another." >&2; exit 1; }
	test -x $(@D)/bin/pip || $(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(2)
	@touch $@
endef

# $(call python,ENVIRONMENT) is its interpreter, with its commands on PATH for child processes.
python = PATH="$(CURDIR)/$(1)/bin:$$PATH" $(1)/bin/python
served = $(call python,$(1)) -m tests.servers -- $(1)/bin/python

.PHONY: test lint docs demo chaos bench matrix matrix-oldest matrix-pinned matrix-newest

test: $(VENV)/.installed
	@# Tests start hundreds of interpreters, and under PYTHONDONTWRITEBYTECODE each would compile these anew.
	@$(VENV)/bin/python -m compileall -q src tests examples
	$(call served,$(VENV)) -m pytest $(PYTEST_OPTIONS) $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/.installed
	$(VENV)/bin/python -m zensical build --strict --clean
	@echo "To read it: python3 -m http.server --bind 127.0.0.1 --directory site"

demo: .venv-demo/.installed
	@$(call python,.venv-demo) -m examples.publishing.demo

chaos: $(VENV)/.installed
	$(call served,$(VENV)) -m pytest -m chaos
	$(call python,$(VENV)) -m tests.chaos $(ARGS)

bench: $(VENV)/.installed
	$(call python,$(VENV)) -m benchmarks $(ARGS)

# $(call leg,ENVIRONMENT,RABBITMQ,POSTGRESQL,MYSQL) starts servers of those releases, whatever others are exported.
# With no release of MySQL it starts the system's MariaDB.
leg = DOSTAVKA_TEST_RABBITMQ= DOSTAVKA_TEST_POSTGRES= DOSTAVKA_TEST_MYSQL= \
	DOSTAVKA_TEST_RABBITMQ_RELEASE=$(2) DOSTAVKA_TEST_POSTGRES_RELEASE=$(3) DOSTAVKA_TEST_MYSQL_RELEASE=$(4) \
	$(call served,$(1)) -m tests.matrix $(PYTEST_OPTIONS) $(ARGS)

matrix: matrix-oldest matrix-pinned matrix-newest

matrix-oldest: .venv-oldest/.installed
	$(call leg,.venv-oldest,3.10,15,)

matrix-pinned: $(VENV)/.installed
	$(call leg,$(VENV),4.0,13,)

matrix-newest: .venv-newest/.installed
	$(call leg,.venv-newest,4.3,18,9.7)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(call install,$(PYTHON),-c constraints.txt -e '.[dev]')

.venv-demo/.installed: pyproject.toml constraints.txt
	$(call install,$(PYTHON),-c constraints.txt -e '.[$(DEMO_EXTRAS)]' fastapi httpx rich uvicorn)

# A newer FastAPI would refuse the oldest Starlette.
.venv-oldest/.installed: pyproject.toml Makefile
	$(call install,$(OLDEST_PYTHON),-e '.[$(MATRIX_EXTRAS)]' $$($(OLDEST_PYTHON) tests/matrix/oldest.py) $(MATRIX_TOOLS) 'fastapi<0.116')

# Upgraded on every run, since "newest" changes without any file changing.
.PHONY: .venv-newest/.installed
.venv-newest/.installed:
	$(call install,$(NEWEST_PYTHON),--upgrade --upgrade-strategy eager -e '.[$(MATRIX_EXTRAS)]' $(MATRIX_TOOLS))
