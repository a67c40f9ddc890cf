PYTHON ?= python3
VENV ?= .venv
# Further arguments for pip, such as torch or "jax[cuda13]".
WITH ?=

.PHONY: demo test benchmark lint

demo: $(VENV)/.examples
	$(VENV)/bin/python examples/train_lm.py $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

benchmark: $(VENV)/.benchmark
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for the extra of that name in pyproject.toml.
$(addprefix $(VENV)/., examples test benchmark lint): $(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]" $(WITH)
	touch $@
