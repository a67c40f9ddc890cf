"""How far Adam moves on noisy gradients with narrow state, as a ratio to float32's distance.

Run it from the repository's root: python -m benchmarks.distance
"""

import json

import jax
import jax.numpy as jnp

import optax_ext
from benchmarks.machine import RESULTS

SHAPE, STEPS, SIGNAL = (64, 128), 5000, 0.1


def _distance(state_dtype: str | None, steps: int) -> float:
    """Each gradient is unit noise about `SIGNAL`, times a size that is its element's own."""
    tx = optax_ext.adam(1e-3, state_dtype=state_dtype)
    sizes = jnp.exp(jax.random.normal(jax.random.key(0), SHAPE))

    def advance(run: tuple[jax.Array, object], key: jax.Array) -> tuple[object, None]:
        params, state = run
        grads = sizes * (SIGNAL + jax.random.normal(key, SHAPE))
        return optax_ext.step(tx, grads, state, params), None

    start, keys = jnp.zeros(SHAPE), jax.random.split(jax.random.key(1), steps)
    (params, _), _ = jax.lax.scan(advance, (start, tx.init(start)), keys)
    return -float(params.mean())


def distance_ratio(state_dtype: str, steps: int = STEPS) -> float:
    return _distance(state_dtype, steps) / _distance(None, steps)


if __name__ == "__main__":
    ratios = {name: round(distance_ratio(name), 3) for name in ("bfloat16", "int8", "int4")}
    print(ratios)
    (RESULTS / "distance.json").write_text(json.dumps({"steps": STEPS} | ratios, indent=1) + "\n")
