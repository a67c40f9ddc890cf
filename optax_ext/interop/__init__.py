"""Continues a run that began elsewhere, or hands one back.

Every function returns a new state and changes none of its arguments. None imports a framework.
"""

from optax_ext.interop._convert import convert, from_optax, to_optax
from optax_ext.interop._paddle import from_paddle
from optax_ext.interop._torch import from_torch, to_torch

__all__ = ["convert", "from_optax", "from_paddle", "from_torch", "to_optax", "to_torch"]
