"""Fused Adam, AdamW, AMSGrad, Adadelta and Muon as Optax gradient transformations."""

from optax_ext._frontend.row_grad import RowGrad
from optax_ext._muon import muon
from optax_ext._step.early import value_and_step
from optax_ext._step.explain import explain
from optax_ext._step.masters import get_masters, set_masters
from optax_ext._step.step import step, step_with_metrics
from optax_ext.aliases import adadelta, adam, adamw, scale_by_adadelta, scale_by_adam
from optax_ext.wrappers.accumulate import accumulate
from optax_ext.wrappers.fuse import fuse
from optax_ext.wrappers.loss_scale import dynamic_loss_scale
from optax_ext.wrappers.with_shardings import with_shardings

__all__ = [
    "RowGrad",
    "accumulate",
    "adadelta",
    "adam",
    "adamw",
    "dynamic_loss_scale",
    "explain",
    "fuse",
    "get_masters",
    "muon",
    "scale_by_adadelta",
    "scale_by_adam",
    "set_masters",
    "step",
    "step_with_metrics",
    "value_and_step",
    "with_shardings",
]
