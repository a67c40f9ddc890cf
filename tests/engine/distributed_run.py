"""One of two processes of `jax.distributed`. Its arguments are an address, its id and a file."""

import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext


def run(devices):
    mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Explicit,), devices=devices)
    rng, specs = np.random.default_rng(0), dict(rows=P("x"), columns=P(None, "x"), whole=P())

    def leaf(spec):
        x = rng.normal(size=(32, 128)).astype(np.float32)
        return jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, spec), lambda index: x[index]
        )

    tx = optax_ext.adamw(0.01, eps=1e-3, amsgrad=True, clip_norm=1.0, state_dtype="bfloat16")
    step, params = jax.jit(functools.partial(optax_ext.step, tx)), jax.tree.map(leaf, specs)
    state = jax.jit(tx.init)(params)
    for _ in range(5):
        params, state = step(jax.tree.map(leaf, specs), state, params)
    return jax.device_get(jax.jit(lambda x: jax.reshard(x, NamedSharding(mesh, P())))(params))


if __name__ == "__main__":
    address, process, output = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # Only process 0 writes to this cache. Once it loads a program that process 1 compiles,
    # XLA's all-gathers between the two hang, with or without an optimizer.
    jax.config.update("jax_enable_compilation_cache", False)
    # Cluster detection would look for cloud metadata servers.
    jax.distributed.initialize(
        address,
        2,
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    np.savez(output, **run(jax.devices()))
