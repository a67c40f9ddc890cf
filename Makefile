PYTHON ?= python3
VENV ?= .venv
# Further arguments for pip, such as ".[cuda]" or torch.
WITH ?=
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# A Python that is newer than the tested ones gets the newest set of versions.
# With CONSTRAINTS= on the command line, pip takes the newest releases instead.
CONSTRAINTS ?= $(firstword $(wildcard constraints/python$(VERSION).txt) constraints/python3.12.txt)

.PHONY: demo finetune test test-arm benchmark lint reference constraints

demo: $(VENV)/.examples
	$(VENV)/bin/python examples/train_lm.py $(ARGS)

finetune: $(VENV)/.finetune
	$(VENV)/bin/python examples/finetune.py $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-arm: | $(VENV)/bin/python
	PYTHON=$(VENV)/bin/python .ci/arm-python -m pytest -q -n 2 \
		tests/test_cpu_generator.py tests/test_cpu_kernel.py tests/test_kernels.py \
		-k "not (gpu or tpu or header)" $(ARGS)

benchmark: $(VENV)/.benchmark
	$(VENV)/bin/python -m benchmarks.speed $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

reference: $(VENV)/.examples
	$(VENV)/bin/python docs/make_reference.py

constraints: | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet uv
	for version in 3.11 3.12; do \
		extras="cpu cuda cuda12 tpu examples finetune test benchmark lint"; \
		if [ $$version = 3.12 ]; then extras="$$extras compilers"; fi; \
		$(VENV)/bin/uv pip compile pyproject.toml $$(printf -- '--extra %s ' $$extras) \
			--quiet --upgrade --no-header --no-annotate --python-version $$version \
			--constraint constraints/limits.txt --output-file constraints/python$$version.txt \
			|| exit; \
	done

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp stands for the extra of that name in pyproject.toml.
$(addprefix $(VENV)/., examples finetune test benchmark lint): $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable ".[$*]" $(WITH)
	touch $@
