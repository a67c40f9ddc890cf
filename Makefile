PYTHON ?= python3
VENV ?= .venv
# Further arguments for pip, such as ".[cuda]" or torch.
WITH ?=
# With UV=uv, that program makes the environments, which is much faster.
UV ?=
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# A Python that is newer than the tested ones gets the newest set of versions.
# With CONSTRAINTS= on the command line, pip takes the newest releases instead.
CONSTRAINTS ?= $(firstword $(wildcard constraints/python$(VERSION).txt) constraints/python3.12.txt)
# How long test-deep draws combinations.
MINUTES ?= 10
# Each needs Python 3.12, and has an environment of its own.
TRAINERS = tunix levanter brax

create = $(if $(UV),$(UV) venv --quiet --python $(PYTHON),$(PYTHON) -m venv) $(1)
install = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/python -m pip install) --quiet

.PHONY: demo finetune finetune-tunix test test-deep test-arm test-trainers $(TRAINERS:%=test-%)
.PHONY: report lint reference constraints

demo: $(VENV)/.examples
	$(VENV)/bin/python examples/train_lm.py $(ARGS)

finetune: $(VENV)/.finetune
	$(VENV)/bin/python examples/finetune.py $(ARGS)

finetune-tunix: $(VENV)-tunix/.installed
	$(VENV)-tunix/bin/python examples/finetune_with_tunix.py $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(ARGS)

test-deep: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -k fresh_draws --draw-minutes $(MINUTES) tests/combinations $(ARGS)

test-arm: | $(VENV)/bin/python
	PYTHON=$(VENV)/bin/python .ci/arm-python -m pytest -q -n 2 \
		tests/kernels/test_cpu_generator.py tests/kernels/test_cpu_kernel.py tests/kernels/test_kernels.py \
		-k "not (gpu or tpu or header)" $(ARGS)

test-trainers: $(TRAINERS:%=test-%)

# Each trainer brings another JAX, so the primitive's tests run there too.
$(TRAINERS:%=test-%): test-%: $(VENV)-%/.installed
	$(call install,$(VENV)-$*) --dry-run --requirement constraints/$*.in ".[cuda]"
	$(VENV)-$*/bin/python -m pytest -q -p no:cacheprovider $(ARGS) tests/trainers/test_$*.py \
		tests/engine/test_plain_update.py::test_the_kernel_writes_the_weight_in_place_and_no_update

# A Python that has JAX and Optax already runs it as it is. Else it gets an environment, with
# JAX for CUDA if the machine has an NVIDIA driver.
report:
	@if $(PYTHON) -c 'import jax, optax' 2>/dev/null; then \
		$(PYTHON) -m benchmarks.report $(ARGS); \
	else \
		$(MAKE) $(VENV)/.benchmark $(if $(WITH),,$(if $(shell command -v nvidia-smi),WITH='-e ".[cuda]"')) && \
		$(VENV)/bin/python -m benchmarks.report $(ARGS); \
	fi

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

reference: $(VENV)/.examples
	$(VENV)/bin/python docs/make_reference.py

PIN = $(or $(UV),$(VENV)/bin/uv) pip compile pyproject.toml --quiet --no-header --no-annotate
EXTRAS = cpu cuda cuda12 tpu examples finetune test benchmark lint
UPGRADE ?= --upgrade

constraints: $(VENV)/.lint
	$(PIN) $(UPGRADE) $(EXTRAS:%=--extra %) --python-version 3.11 \
		--constraint constraints/limits.txt --output-file constraints/python3.11.txt
	$(PIN) $(UPGRADE) $(EXTRAS:%=--extra %) --extra compilers --python-version 3.12 \
		--constraint constraints/limits.txt --output-file constraints/python3.12.txt
	$(PIN) $(UPGRADE) constraints/oldest.in --extra test --python-version 3.11 \
		--output-file constraints/oldest.txt
	for name in $(TRAINERS); do \
		$(PIN) $(UPGRADE) constraints/$$name.in --extra cpu --python-version 3.12 \
			--output-file constraints/$$name.txt || exit; \
	done

$(VENV)/bin/python:
	$(call create,$(VENV))

# Each stamp stands for the extra of that name in pyproject.toml.
$(addprefix $(VENV)/., examples finetune test benchmark lint): $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(VENV)/bin/python
	$(call install,$(VENV)) $(addprefix --constraint ,$(CONSTRAINTS)) --editable ".[$*]" $(WITH)
	touch $@

$(TRAINERS:%=$(VENV)-%/.installed): $(VENV)-%/.installed: pyproject.toml constraints/%.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "The trainers need Python 3.12. Pass PYTHON=python3.12.")'
	test -d $(@D) || $(call create,$(@D))
	$(call install,$(@D)) --requirement constraints/$*.txt --editable ".[cpu]"
	touch $@
