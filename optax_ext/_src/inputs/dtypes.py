"""What the width of a float means for its arithmetic."""

import jax.numpy as jnp
import numpy as np


def is_half(dtype: np.dtype) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype that arithmetic on this one is done in."""
    return jnp.dtype("float32") if dtype.itemsize < 4 else dtype
