# Needs only make and Python 3.11 or later. Each target builds the environment it runs in.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
WORKERS ?= 5
VENV ?= .venv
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

.PHONY: test lint docs demo chaos bench matrix matrix-oldest matrix-newest

test: $(VENV)/.installed
	@# Tests start hundreds of interpreters, and under PYTHONDONTWRITEBYTECODE each would compile these anew.
	@$(VENV)/bin/python -m compileall -q src tests examples
	$(call served,$(VENV)) -m pytest -n $(WORKERS) --dist worksteal -o tmp_path_retention_policy=failed $(ARGS)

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

matrix: matrix-oldest matrix-newest

matrix-oldest matrix-newest: matrix-%: .venv-%/.installed
	$(call served,.venv-$*) -m pytest -n $(WORKERS) $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(call install,$(PYTHON),-c constraints.txt -e '.[dev]')

.venv-demo/.installed: pyproject.toml constraints.txt
	$(call install,$(PYTHON),-c constraints.txt -e '.[$(DEMO_EXTRAS)]' fastapi httpx rich uvicorn)

.venv-oldest/.installed: pyproject.toml
	$(call install,$(OLDEST_PYTHON),-e '.[dev]' sqlalchemy==2.0.38 pika==1.3.2)

# Upgraded on every run, since "newest" changes without any file changing.
.PHONY: .venv-newest/.installed
.venv-newest/.installed:
	$(call install,$(NEWEST_PYTHON),--upgrade -e '.[dev]' sqlalchemy pika)
