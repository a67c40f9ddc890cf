"""What can be drawn of a transformation, and how to build it here and in plain Optax."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ext
from benchmarks.storage import EIGHT_BYTES, FIVE_BYTES, THREE_BYTES
from tests import reference

RATE, EPS, DECAY, CLIP, LOSS_SCALE = 0.02, 0.01, 0.1, 20.0, 4.0


class Storage(NamedTuple):
    dtype: str
    options: dict
    error: float
    """The largest distance from the float32 run, as a share of the distance travelled."""


STORAGES = {
    "float32": Storage("float32", {}, 0.001),
    "master": Storage("bfloat16", {}, 0.02),
    "float16": Storage("float16", {}, 0.02),
    "8 bytes": Storage("bfloat16", EIGHT_BYTES, 0.02),
    "5 bytes": Storage("bfloat16", FIVE_BYTES, 0.1),
    "8-bit state": Storage("float32", {"state_dtype": "int8"}, 0.1),
    "3 bytes": Storage("bfloat16", THREE_BYTES, 0.35),
}
LAST_DIGIT = {"bfloat16": 2.0**-11, "float16": 2.0**-14, "float32": 2.0**-11}
"""Of a weight between 1/16 and 1/8. A float32 one takes the steps that bfloat16 does."""
ROUNDED_WEIGHTS = 0.15
"""The error where a later transformation leaves the weights no master."""


def has_matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _direction(library, learning_rate, **options):
    return optax.chain(
        library.scale_by_adam(eps=EPS, **options),
        optax.add_decayed_weights(DECAY),
        optax.scale_by_learning_rate(learning_rate),
    )


def _our_direction(learning_rate, master_weights=None, **options):
    return _direction(optax_ext, learning_rate, **options)


def _fused(factory):
    return lambda learning_rate, **options: optax_ext.fuse(
        factory(learning_rate), **options
    ), factory


def _our_muon(learning_rate, **options):
    matrices = optax_ext.by_path({"*bias*": False}, default=True)
    return optax_ext.muon(learning_rate, matrices=matrices, **options)


def _muon_with_sgd(learning_rate, **options):
    return _our_muon(learning_rate, others=optax.sgd(learning_rate), **options)


def _muon_in_sections(learning_rate, **options):
    marks = functools.partial(jax.tree.map, lambda x: x.ndim > 1 and optax_ext.Matrix(sections=2))
    return optax_ext.muon(learning_rate, matrices=marks, **options)


def _found_marks(params):
    """Those of a loss in which each leaf is a hidden layer."""

    def loss(weights):
        params, first, last = weights
        layers = (x for x in jax.tree.leaves(params) if x.ndim > 1)
        hidden = jnp.ones(2) @ first
        results = ((hidden * jnp.ones((*x.shape[:-2], 1, x.shape[-2]))) @ x for x in layers)
        return [x.sum() * jnp.ones(2) @ last for x in results]

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), params)
    return optax_ext.matrices_of(loss, (shapes, np.ones(2, "float32"), np.ones(2, "float32")))[0]


def _muon_with_found_marks(learning_rate, **options):
    return optax_ext.muon(learning_rate, matrices=_found_marks, **options)


def _plain_muon(others, sections=1):
    def build(learning_rate):
        parts = {
            True: reference.muon(learning_rate, sections=sections),
            False: others(learning_rate),
        }
        return optax.partition(parts, has_matrices)

    return build


def _both(name, **options):
    return tuple(functools.partial(getattr(x, name), **options) for x in (optax_ext, optax))


OPTIMIZERS = {
    "adam": _both("adam", eps=EPS, nesterov=True),
    "adamw": _both("adamw", eps=EPS, weight_decay=DECAY, mask=has_matrices),
    "amsgrad": (
        functools.partial(
            optax_ext.adam, eps=EPS, amsgrad=True, convention="optax", per_leaf_count=True
        ),
        functools.partial(optax.amsgrad, eps=EPS),
    ),
    "adadelta": _both("adadelta", eps=0.5),
    "direction": (_our_direction, functools.partial(_direction, optax)),
    "fused adamw": _fused(functools.partial(optax.adamw, eps=EPS, weight_decay=DECAY)),
    "fused sgd": _fused(functools.partial(optax.sgd, momentum=0.9)),
    "fused lamb": _fused(lambda rate: optax.lamb(10 * rate, eps=EPS)),
    "muon": (_our_muon, _plain_muon(optax.adam)),
    "muon with sgd": (_muon_with_sgd, _plain_muon(optax.sgd)),
    "muon with found marks": (_muon_with_found_marks, _plain_muon(optax.adam)),
    "muon in sections": (_muon_in_sections, _plain_muon(optax.adam, sections=2)),
}
TAKE_4_BITS = {"adam", "adamw", "direction"}
TAKE_LR_SCALE = {"adam", "adamw", "amsgrad", "adadelta", "muon", "muon in sections"}


def _lr_scales(params):
    by_rank = {1: 0.5, 2: 1.0, 3: np.float32([0.5, 1, 1.5]).reshape(3, 1, 1)}
    return jax.tree.map(lambda x: by_rank[x.ndim], params)


def _with_lr_scales(updates, _):
    return jax.tree.map(jnp.multiply, updates, _lr_scales(updates))


def _for_both(wrap):
    return wrap, wrap


def _masked(tx):
    def rest(params):
        return jax.tree.map(lambda x: x.ndim <= 1, params)

    return optax.chain(optax.masked(tx, has_matrices), optax.masked(optax.set_to_zero(), rest))


def _partition(other):
    """`other` takes the rate."""

    def labels(params):
        return jax.tree.map(lambda x: "other" if x.ndim == 2 else "ours", params)

    return lambda tx, rate: optax.partition({"ours": tx, "other": other(rate)}, labels)


def _multi_steps(tx):
    return optax.MultiSteps(tx, 2).gradient_transformation()


def batch_weight(number):
    return 1.0 + 2 * (number % 2)


def _weighted_multi_steps(tx):
    return optax.chain(optax.scale_by_schedule(lambda n: batch_weight(n) / 2), _multi_steps(tx))


def _followed_by(follower):
    return _for_both(lambda tx: optax.chain(tx, follower))


# Each is a pair of ours and Optax's.
WRAPPERS = {
    "clip": _for_both(lambda tx: optax.chain(optax.clip_by_global_norm(2 * CLIP), tx)),
    "one pass": (
        lambda tx: optax_ext.clip_in_one_pass(tx, 1.5 * CLIP),
        lambda tx: optax.chain(optax.clip_by_global_norm(1.5 * CLIP), tx),
    ),
    "scale": _followed_by(optax.scale(0.5)),
    "schedule": _followed_by(optax.scale_by_schedule(lambda n: 1 + n % 4 / 4)),
    "sometimes 1": _followed_by(optax.scale_by_schedule(lambda n: 1.0 * (n % 4 == 1))),
    "ema": _followed_by(optax.ema(0.5)),
    "masked": _for_both(_masked),
    "MultiSteps": _for_both(_multi_steps),
    "apply_if_finite": _for_both(lambda tx: optax.apply_if_finite(tx, 9)),
    "accumulate": (lambda tx: optax_ext.accumulate(tx, 2), _multi_steps),
    "weighted": (lambda tx: optax_ext.accumulate(tx, 2, weighted=True), _weighted_multi_steps),
    "loss scale": (
        lambda tx: optax_ext.dynamic_loss_scale(tx, LOSS_SCALE, growth_interval=10**6),
        lambda tx: optax.chain(optax.scale(1 / LOSS_SCALE), tx),
    ),
    "fuse": (optax_ext.fuse, lambda tx: tx),
}
PARTITIONS = {
    "frozen part": _for_both(_partition(lambda _: optax.set_to_zero())),
    "second part": tuple(map(_partition, _both("adam", eps=EPS))),
}
ALL_WRAPPERS = (*WRAPPERS, *PARTITIONS, "with_shardings")
WINDOWS = {"MultiSteps", "accumulate", "weighted"}
FACTORS = {"scale", "schedule", "sometimes 1"}
CONDS = {"MultiSteps", "apply_if_finite"}


@dataclasses.dataclass(frozen=True)
class Recipe:
    optimizer: str = "adam"
    storage: str = "float32"
    is_guarded: bool = False
    is_injected: bool = False
    has_lr_scale: bool = False
    is_slow: bool = False
    """Whether its steps lie far below the last digit of a 16-bit weight."""
    wrappers: tuple[str, ...] = ()
    """From the innermost to the outermost."""

    @property
    def dtype(self):
        return STORAGES[self.storage].dtype

    @property
    def rate(self):
        # An element of Muon's direction is about a tenth of Adam's.
        share = 1 / 2 if "muon" in self.optimizer else 1 / 8
        return share * LAST_DIGIT[self.dtype] if self.is_slow else RATE

    def has_any(self, *names):
        return not set(names).isdisjoint(self.wrappers)

    def _wrapped(self, tx, side, shardings=None):
        for name in self.wrappers:
            if name in PARTITIONS:
                tx = PARTITIONS[name][side](tx, self.rate)
            elif name in WRAPPERS:
                tx = WRAPPERS[name][side](tx)
            elif shardings:
                tx = optax_ext.with_shardings(tx, shardings)
        return tx

    def ours(self, shardings):
        options = dict(STORAGES[self.storage].options)
        options |= {"clip_norm": CLIP, "skip_nonfinite": True} if self.is_guarded else {}
        options |= {"lr_scale": _lr_scales} if self.has_lr_scale else {}

        def build(learning_rate):
            return OPTIMIZERS[self.optimizer][0](learning_rate, **options)

        if self.is_injected:
            build = optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)
        return self._wrapped(build(self.rate), side=0, shardings=shardings)

    def plain(self):
        tx = OPTIMIZERS[self.optimizer][1](self.rate)
        tx = optax.chain(optax.clip_by_global_norm(CLIP), tx) if self.is_guarded else tx
        tx = optax.chain(tx, optax.stateless(_with_lr_scales)) if self.has_lr_scale else tx
        return self._wrapped(tx, side=1)

    @property
    def may_round_weights(self):
        """Whether 16-bit weights may be left with no master, and be rounded stochastically."""
        is_changed = self.optimizer == "direction" or self.has_any(*FACTORS)
        return self.storage == "3 bytes" or (self.dtype != "float32" and is_changed)

    @property
    def error(self):
        rounding = ROUNDED_WEIGHTS * self.may_round_weights
        # Muon rounds its result to bfloat16.
        return max(STORAGES[self.storage].error, rounding, 0.01 * ("muon" in self.optimizer))

    @property
    def skips_a_nan(self):
        """Whether a NaN gradient leaves the run as if that call had not been made."""
        if not self.wrappers:
            return self.is_guarded and self.optimizer != "direction"
        return self.wrappers[-1] == "apply_if_finite"

    @property
    def needs_step(self):
        """Through `update`, the manual says that these chains lose small steps."""
        inner = [set(self.wrappers[:i]) for i, x in enumerate(self.wrappers) if x in FACTORS]
        is_lost = "ema" in self.wrappers or any(x & CONDS for x in inner)
        return is_lost and self.dtype != "float32"

    def is_allowed(self):
        """Leaves out what the manual refuses, and what Optax itself cannot do."""
        names, options = self.wrappers, STORAGES[self.storage].options
        keepers = names.count("fuse") + self.optimizer.startswith("fused")
        # Optax's float32 rate would widen only one branch of the `cond`.
        widens = self.optimizer == "direction" and self.is_injected and self.dtype != "float32"
        clipped = {x for i, x in enumerate(names) if "one pass" in names[i + 1 :]}
        checked = {x for i, x in enumerate(names) if "apply_if_finite" in names[i + 1 :]}
        refused = (
            # Optax's clip would count the frozen gradients, and the loss scale.
            bool(clipped & {"masked", "frozen part", "loss scale"}),
            self.storage == "3 bytes" and self.optimizer not in TAKE_4_BITS,
            self.has_lr_scale and self.optimizer not in TAKE_LR_SCALE,
            "fuse" in names and (keepers > 1 or "master_weights" in options),
            "apply_if_finite" in names and widens,
            # The same holds for unscaled float16 gradients, which we hand on in float32.
            "loss scale" in checked and self.dtype == "float16",
            sum(name in WINDOWS for name in names) > 1,  # Four calls would make only one step.
            names.count("loss scale") > 1,
            "sometimes 1" in names and self.has_any(*WINDOWS),  # It could miss every window's end.
        )
        return not any(refused)
