"""How far Adam moves on noisy gradients with narrow state, as a ratio to float32's distance.

Run it from the repository's root: python -m benchmarks.distance
"""

import functools
import json
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

import optax_ext
from benchmarks.machine import RESULTS

SHAPE = 64, 128
Gradient = Callable[[jax.Array], jax.Array]
"""Of the step's number."""


def _noise(number: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(jax.random.key(1), number), SHAPE)


def noisy(number: jax.Array) -> jax.Array:
    """Unit noise about a mean of 0.1, times a size that is each element's own."""
    return jnp.exp(jax.random.normal(jax.random.key(0), SHAPE)) * (0.1 + _noise(number))


def beside_a_loud_one(number: jax.Array, loudness: jax.Array | float = 1e3) -> jax.Array:
    return jnp.ones(SHAPE).at[:, ::32].set(loudness)


def shrinking(number: jax.Array) -> jax.Array:
    return (0.3 + _noise(number)) * jnp.where(number < 2000, 1, 1e-3)


def periodic(number: jax.Array, period: jax.Array | int) -> jax.Array:
    """Each row has a gradient once in a period, as that of a rare token has."""
    rows = jnp.arange(SHAPE[0])[:, None]
    return jnp.broadcast_to((number + rows) % period == 0, SHAPE).astype(jnp.float32)


def distances(gradient: Gradient, steps: range, **options: object) -> jax.Array:
    """How far each element moves in these steps."""
    tx, zeros = optax_ext.adam(1.0, **options), jnp.zeros(SHAPE)

    def advance(number: jax.Array, run: tuple[jax.Array, object]) -> tuple[jax.Array, object]:
        step, state = optax_ext.step(tx, gradient(number), run[1], zeros)
        return run[0] - (number >= steps.start) * step, state

    return jax.lax.fori_loop(0, steps.stop, advance, (zeros, tx.init(zeros)))[0]


def _ratio(gradient: Gradient, steps: range, state_dtype: str, **options: object) -> jax.Array:
    narrow, wide = (
        distances(gradient, steps, state_dtype=x, **options) for x in (state_dtype, None)
    )
    return narrow.mean() / wide.mean()


# CI turns XLA's optimisation off, which makes so many steps slow.
_optimised = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})


def distance_ratio(gradient: Gradient, steps: range, state_dtype: str, **options: object) -> float:
    return float(_optimised(lambda: _ratio(gradient, steps, state_dtype, **options))())


def ratios_by_period(periods: Sequence[int], state_dtype: str) -> jax.Array:
    def ratio(period: jax.Array) -> jax.Array:
        return _ratio(functools.partial(periodic, period=period), range(6000), state_dtype)

    return _optimised(functools.partial(jax.lax.map, ratio))(jnp.array(periods))


if __name__ == "__main__":
    cases = {noisy: range(5000), beside_a_loud_one: range(1000), shrinking: range(8000, 10_000)}
    names = "bfloat16", "int8", "int4"
    report = {
        gradient.__name__: {name: round(distance_ratio(gradient, steps, name), 3) for name in names}
        for gradient, steps in cases.items()
    }
    by_period = {name: ratios_by_period(range(1, 151), name).tolist() for name in names}
    for label, pick in (("periodic_least", min), ("periodic_most", max)):
        report[label] = {name: round(pick(ratios), 3) for name, ratios in by_period.items()}
    print(report)
    (RESULTS / "distance.json").write_text(json.dumps(report, indent=1) + "\n")
