"""The public factories. They hold signatures and documentation, and hand their arguments on."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.inputs import checks
from optax_ext._src.inputs.optax_internals import keeps_tree_functions
from optax_ext._src.inputs.trees import PyTree
from optax_ext._src.optimizers.descent import Descent
from optax_ext._src.optimizers.rules.adadelta import Adadelta
from optax_ext._src.optimizers.rules.adam import Adam
from optax_ext._src.optimizers.rules.optimizer import optimizer


def _adam_rule(amsgrad: bool, nesterov: bool, convention: str) -> Adam:
    checks.one_of("convention", convention, ("torch", "paddle", "mindspore", "optax"))
    return Adam(checks.flag("amsgrad", amsgrad), checks.flag("nesterov", nesterov), convention)


@keeps_tree_functions
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: PyTree = None,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    lr_scale: PyTree = None,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    lazy: bool = False,
    master_weights: DTypeLike | None = "float32",
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam, with optional L2 decay. Update `t` computes::

        g = g + weight_decay * p
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        p = p - learning_rate * (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Args:
        learning_rate: A number, or a schedule of the count of updates made so far.
        b1: The decay of the mean of the gradients.
        b2: The decay of the mean of their squares.
        eps: Added to the denominator, outside the root.
        eps_root: Added to the denominator, inside the root.
        mu_dtype: The storage of `mu`, if it differs from `state_dtype`. A complex leaf takes only
            a complex dtype.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: Which leaves decay: a tree prefix of booleans, or a function of the parameters that
            returns one.
        amsgrad: Divide by the largest `nu` so far.
        nesterov: Use Nesterov momentum.
        convention: Whom to follow where frameworks differ: "torch", "paddle", "mindspore" or
            "optax".
        maximize: Ascend. Decay still pulls towards zero.
        lr_scale: Factors on each leaf's rate, decay included, in either of the forms of `mask`.
            A factor may be an array that broadcasts to its leaf, as for stacked layers.
        per_leaf_count: Correct each leaf's bias by the number of gradients that it has had.
        clip_norm: Clip the unscaled gradients to this global norm.
        skip_nonfinite: Skip a step whose gradients or scale hold an inf or a NaN, or whose
            gradients are large enough to overflow a moment.
        skip_above: Skip a step whose unscaled, unclipped global norm exceeds this, or is NaN.
        lazy: Let a `RowGrad` change only the rows that it names, decay included.
        master_weights: Extra precision for 16-bit leaves: "float32", "int16", "int8" or None.
        state_dtype: The storage of the moments: None (float32 or wider), "bfloat16", "int8", or
            for Adam without `amsgrad`, "int4". It may differ by leaf, in the forms of `mask`.
        rounding: "stochastic" or "nearest", for whatever is stored in fewer than 32 bits.
        seed: The seed of the stochastic rounding.
        backend: "auto", or "xla", "cpu", "gpu" or "tpu" to force one. A forced kernel raises an
            error where it cannot run.
        interpret: Run a forced GPU or TPU kernel in the Pallas interpreter, which is for tests.

    Returns:
        A transformation whose `update` also takes `grad_scale`, and `skip_update` or `found_inf`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> tx, params = optax_ext.adam(0.1), jnp.ones(2)
        >>> params, state = optax_ext.step(tx, jnp.array([3.0, -5.0]), tx.init(params), params)
        >>> print(f"{params[0]:.3f} {params[1]:.3f}")
        0.900 1.100
    """
    return optimizer(_adam_rule(amsgrad, nesterov, convention), locals(), Descent.of(locals()))


@keeps_tree_functions
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: PyTree = None,
    *,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    lr_scale: PyTree = None,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    lazy: bool = False,
    master_weights: DTypeLike | None = "float32",
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled decay. The arguments, `mu` and `nu` are those of `adam`, and then::

    d = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
    p = p - learning_rate * (d + weight_decay * p)
    """
    descent = Descent.of(locals(), decoupled=True)
    return optimizer(_adam_rule(amsgrad, nesterov, convention), locals(), descent)


@keeps_tree_functions
def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    amsgrad: bool = False,
    nesterov: bool = False,
    convention: str = "torch",
    maximize: bool = False,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    lazy: bool = False,
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction `d` of `adamw`, with no rate, sign or decay. `adam` lists the arguments."""
    return optimizer(_adam_rule(amsgrad, nesterov, convention), locals())


@keeps_tree_functions
def adadelta(
    learning_rate: optax.ScalarOrSchedule | None = 1.0,
    rho: ArrayLike = 0.9,
    eps: ArrayLike = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: PyTree = None,
    *,
    maximize: bool = False,
    lr_scale: PyTree = None,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    lazy: bool = False,
    master_weights: DTypeLike | None = "float32",
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adadelta, with optional L2 decay. Each update computes::

        g = g + weight_decay * p
        e_g = rho * e_g + (1 - rho) * g**2
        d = g * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * d**2
        p = p - learning_rate * d

    Args:
        learning_rate: As for `adam`. None means 1, so unlike `optax.adadelta()` this descends.
        rho: The decay of both means.
        eps: Added inside both roots.
        weight_decay_mask: The `mask` of `adam`, which describes the other arguments too.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> tx, params = optax_ext.adadelta(), jnp.zeros(1)
        >>> params, state = optax_ext.step(tx, jnp.ones(1), tx.init(params), params)
        >>> print(params.round(5))
        [-0.00316]
    """
    learning_rate = 1.0 if learning_rate is None else learning_rate
    return optimizer(Adadelta(), locals(), Descent.of(locals()))


@keeps_tree_functions
def scale_by_adadelta(
    rho: ArrayLike = 0.9,
    eps: ArrayLike = 1e-6,
    *,
    maximize: bool = False,
    per_leaf_count: bool = False,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    lazy: bool = False,
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction `d` of `adadelta`, with no rate, sign or decay, and with its arguments."""
    return optimizer(Adadelta(), locals())
