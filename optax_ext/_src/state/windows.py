"""Ends the windows of `accumulate` in any state, and counts their skips."""

import jax
import jax.numpy as jnp

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.state.counts import next_count
from optax_ext._src.state.search import MasterKeeper, WindowState, find, replace


def is_asked_to_close(extra: Extra) -> jax.Array:
    given = extra.get("close_window")
    return jnp.asarray(
        given is not None and checks.scalar("close_window", checks.single(given)), bool
    )


def counted(count: jax.Array, happened: jax.Array) -> jax.Array:
    return jnp.where(happened, next_count(count), count)


def with_a_skip(state: PyTree, happened: jax.Array) -> PyTree:
    return replace(MasterKeeper, lambda x: x._replace(skipped=counted(x.skipped, happened)), state)


def with_windows_given_up(state: PyTree, extra: Extra, *, is_dropped: jax.Array) -> PyTree:
    """If a call that was to close its windows never reached them, they end as skips."""
    if extra.get("close_window") is None:
        return state
    ends = is_dropped & is_asked_to_close(extra)

    def ended(old: WindowState) -> WindowState:
        names = {"micro_step", "spoiled", "total_weight"} & set(old._fields)
        fields = {
            k: jnp.where(ends, jnp.zeros_like(x), x) for k, x in old._asdict().items() if k in names
        }
        inner = replace(WindowState, ended, old.inner_state)
        return old._replace(
            inner_state=inner if find(WindowState, inner) else with_a_skip(inner, ends),
            skipped_windows=counted(old.skipped_windows, ends),
            **fields,
        )

    return replace(WindowState, ended, state)
