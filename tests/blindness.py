"""Breaks each of the ways in which we read JAX's traces, as a new JAX might."""

import contextlib
import warnings

import jax
import pytest
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from pallas_kernels.running import primitive, trust
from pallas_kernels.tracing import jaxprs, lowering, tracers, update_tracer


def _moved(*args, **kwargs):
    raise AttributeError("it has moved")


def _rename_the_trace(patch):
    renamed = type("RenamedTrace", (), {})()
    patch.setattr(core, "find_top_trace", lambda _: renamed)


def _pass_the_dce_rule_more(patch):
    rule = partial_eval.dce_rules[primitive._primitive()]
    patch.setitem(partial_eval.dce_rules, primitive._primitive(), lambda *args: rule(*args, 0, 0))


# These cost the kernels, with one warning.
LOUD = {
    "the trace's name": _rename_the_trace,
    "the tracer": lambda patch: patch.delattr(partial_eval, "DynamicJaxprTracer"),
    "name stacks": lambda patch: patch.delattr(source_info_util, "current_name_stack"),
    "the DCE rule": _pass_the_dce_rule_more,
    "the primitive": lambda patch: patch.setattr(primitive, "_primitive", _moved),
    "the lowering": lambda patch: patch.setattr(lowering, "target_of", _moved),
}
QUIET = {
    "producers": lambda patch: patch.setattr(tracers, "_producer", _moved),
    "scans": lambda patch: patch.setattr(jaxprs, "_SCAN_PARAMS", set()),
}
BREAKS = LOUD | QUIET


def _forget():
    trust.forget()
    update_tracer._update_type.cache_clear()
    jax.clear_caches()


@contextlib.contextmanager
def blind_to(name):
    """Gives the list of the warnings."""
    _forget()
    with contextlib.ExitStack() as stack:
        stack.callback(_forget)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        BREAKS[name](patch)
        yield stack.enter_context(warnings.catch_warnings(record=True, action="always"))
