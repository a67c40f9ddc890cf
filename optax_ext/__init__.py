"""Fused Adam, AdamW, AMSGrad, Adadelta and Muon as Optax gradient transformations."""

from optax_ext import interop, states
from optax_ext._src.inputs.by_path import by_path
from optax_ext._src.inputs.row_grad import RowGrad
from optax_ext._src.optimizers.fuse.api import fuse
from optax_ext._src.optimizers.muon.api import muon
from optax_ext._src.optimizers.muon.matrices import Matrix
from optax_ext._src.optimizers.muon.matrices_of.api import explain_matrices, matrices_of
from optax_ext._src.optimizers.rules.factories import (
    adadelta,
    adam,
    adamw,
    scale_by_adadelta,
    scale_by_adam,
)
from optax_ext._src.steps.explaining.explain import explain
from optax_ext._src.steps.masters import get_masters, set_masters
from optax_ext._src.steps.step import step, step_with_metrics
from optax_ext._src.steps.value_and_step.api import value_and_step
from optax_ext._src.version import __version__
from optax_ext._src.wrappers.accumulate.api import accumulate
from optax_ext._src.wrappers.clip import clip_in_one_pass
from optax_ext._src.wrappers.loss_scale import dynamic_loss_scale
from optax_ext._src.wrappers.with_shardings import with_shardings

__all__ = [
    "Matrix",
    "RowGrad",
    "__version__",
    "accumulate",
    "adadelta",
    "adam",
    "adamw",
    "by_path",
    "clip_in_one_pass",
    "dynamic_loss_scale",
    "explain",
    "explain_matrices",
    "fuse",
    "get_masters",
    "interop",
    "matrices_of",
    "muon",
    "scale_by_adadelta",
    "scale_by_adam",
    "set_masters",
    "states",
    "step",
    "step_with_metrics",
    "value_and_step",
    "with_shardings",
]
