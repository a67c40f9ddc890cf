"""Fused Adam, AdamW, AMSGrad and Adadelta as Optax gradient transformations."""

from optax_ext._frontend.row_grad import RowGrad
from optax_ext._step.explain import explain
from optax_ext._step.step import step
from optax_ext.aliases import adadelta, adam, adamw, scale_by_adadelta, scale_by_adam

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
