"""A few clipped steps on the CPU kernel. As a program, it prints a digest of their results."""

import hashlib
import os
import sys

if "--one-core" in sys.argv:  # XLA sizes its pool when it starts.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import jax
import numpy as np

import optax_ext

TX = optax_ext.adamw(0.01, clip_norm=1.0, state_dtype="int8", backend="cpu")


@jax.jit
def _steps(params):
    def once(_, carry):
        return optax_ext.step(TX, carry[0], carry[1], carry[0])

    return jax.lax.fori_loop(0, 3, once, (params, TX.init(params)))


def digest():
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape).astype("float32") for shape in [(700, 1001), (5,), (2**18,)]]
    results = _steps(jax.device_put(params, jax.devices("cpu")[0]))
    return hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(results))
    ).hexdigest()


if __name__ == "__main__":
    jax.config.update("jax_cpu_enable_async_dispatch", "--inline" not in sys.argv)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    print(digest())
    if "--count-cache-hits" in sys.argv:
        print(events.count("/jax/compilation_cache/cache_hits"))
