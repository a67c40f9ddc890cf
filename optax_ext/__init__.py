"""Fused Adam, AdamW, AMSGrad and Adadelta as Optax gradient transformations."""

from optax_ext._explain import explain
from optax_ext._rows import RowGrad
from optax_ext._step import step
from optax_ext.rules.adadelta import adadelta, scale_by_adadelta
from optax_ext.rules.adam import adam, adamw, scale_by_adam

__all__ = [
    "RowGrad",
    "adadelta",
    "adam",
    "adamw",
    "explain",
    "scale_by_adadelta",
    "scale_by_adam",
    "step",
]
