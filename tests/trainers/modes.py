"""The optimizers that each trainer is tried with."""

import functools

import jax
import optax

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES

RATE = 3e-3
ADAMW = functools.partial(optax_ext.adamw, RATE)
BASELINE = optax.adamw(RATE)
# The weights' dtype, the optimizer, and how far its loss may be from that of float32 Optax.
MODES = {
    "float32": ("float32", ADAMW(), 1e-4),
    "master": ("bfloat16", ADAMW(), 0.01),
    "8 bytes": ("bfloat16", ADAMW(**EIGHT_BYTES), 0.01),
    "5 bytes": ("bfloat16", ADAMW(**FIVE_BYTES), 0.01),
    "fuse": ("bfloat16", optax_ext.fuse(BASELINE, **FIVE_BYTES), 0.01),
}


def in_mlp(params):
    return jax.tree.map_with_path(lambda path, x: "mlp" in str(path) and x.ndim > 1, params)


# These need only learn.
OTHERS = {
    "3 bytes": ("bfloat16", ADAMW(**THREE_BYTES)),
    "muon": ("bfloat16", optax_ext.muon(RATE, matrices=in_mlp, clip_norm=1.0, **FIVE_BYTES)),
    "amsgrad": ("bfloat16", optax_ext.adam(RATE, amsgrad=True, per_leaf_count=True, **FIVE_BYTES)),
    "adadelta": ("bfloat16", optax_ext.accumulate(optax_ext.adadelta(2.0, **EIGHT_BYTES), 2)),
}
