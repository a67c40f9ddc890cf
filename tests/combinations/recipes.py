"""What can be drawn of a transformation, and how to build it here and in plain Optax."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import strategies as st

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
    return optax_ext.muon(learning_rate, matrices=has_matrices, **options)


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
        results = ((first * jnp.ones((*x.shape[:-2], 1, x.shape[-2]))) @ x for x in layers)
        return [x.sum() * jnp.ones(2) @ last for x in results]

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "float32"), params)
    return optax_ext.matrices_of(loss, (shapes, np.ones((), "float32"), np.ones(2, "float32")))[0]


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


def _for_both(wrap):
    return wrap, wrap


def _masked(tx):
    def rest(params):
        return jax.tree.map(lambda x: x.ndim <= 1, params)

    return optax.chain(optax.masked(tx, has_matrices), optax.masked(optax.set_to_zero(), rest))


def _partition(other):
    def labels(params):
        return jax.tree.map(lambda x: "other" if x.ndim == 2 else "ours", params)

    return lambda tx: optax.partition({"ours": tx, "other": other}, labels)


def _multi_steps(tx):
    return optax.MultiSteps(tx, 2).gradient_transformation()


WRAPPERS = {
    "clip": _for_both(lambda tx: optax.chain(optax.clip_by_global_norm(2 * CLIP), tx)),
    "scale": _for_both(lambda tx: optax.chain(tx, optax.scale(1.5))),
    "schedule": _for_both(lambda tx: optax.chain(tx, optax.scale_by_schedule(lambda n: 1 + n / 4))),
    "masked": _for_both(_masked),
    "frozen part": _for_both(_partition(optax.set_to_zero())),
    "second part": (
        _partition(optax_ext.adam(RATE, eps=EPS)),
        _partition(optax.adam(RATE, eps=EPS)),
    ),
    "MultiSteps": _for_both(_multi_steps),
    "apply_if_finite": _for_both(lambda tx: optax.apply_if_finite(tx, 9)),
    "accumulate": (lambda tx: optax_ext.accumulate(tx, 2), _multi_steps),
    "loss scale": (
        lambda tx: optax_ext.dynamic_loss_scale(tx, LOSS_SCALE),
        lambda tx: optax.chain(optax.scale(1 / LOSS_SCALE), tx),
    ),
    "with_shardings": (None, lambda tx: tx),
    "fuse": (optax_ext.fuse, lambda tx: tx),
}
WINDOWS = {"MultiSteps", "accumulate"}


@dataclasses.dataclass(frozen=True)
class Recipe:
    optimizer: str
    storage: str
    is_guarded: bool = False
    is_injected: bool = False
    wrappers: tuple[str, ...] = ()
    """From the innermost to the outermost."""

    def ours(self, shardings):
        options = dict(STORAGES[self.storage].options)
        options |= {"clip_norm": CLIP, "skip_nonfinite": True} if self.is_guarded else {}

        def build(learning_rate):
            return OPTIMIZERS[self.optimizer][0](learning_rate, **options)

        if self.is_injected:
            build = optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)
        tx = build(RATE)
        for name in self.wrappers:
            is_told = name == "with_shardings"
            tx = optax_ext.with_shardings(tx, shardings) if is_told else WRAPPERS[name][0](tx)
        return tx

    def plain(self):
        tx = OPTIMIZERS[self.optimizer][1](RATE)
        tx = optax.chain(optax.clip_by_global_norm(CLIP), tx) if self.is_guarded else tx
        return functools.reduce(lambda tx, name: WRAPPERS[name][1](tx), self.wrappers, tx)

    @property
    def error(self):
        storage = STORAGES[self.storage]
        is_changed = self.optimizer == "direction" or {"scale", "schedule"} & {*self.wrappers}
        is_rounded = storage.dtype != "float32" and is_changed
        # Muon rounds its result to bfloat16.
        return max(
            storage.error, ROUNDED_WEIGHTS * bool(is_rounded), 0.01 * ("muon" in self.optimizer)
        )

    @property
    def skips_a_nan(self):
        """Whether a NaN gradient leaves the run as if that call had not been made."""
        if not self.wrappers:
            return self.is_guarded and self.optimizer != "direction"
        return self.wrappers[-1] == "apply_if_finite"


def _can_wrap(name, recipe):
    """Leaves out what the manual refuses, and what Optax itself cannot do."""
    inner, storage = set(recipe.wrappers), STORAGES[recipe.storage]
    if name == "fuse":  # Only one layer may keep masters.
        has_fuse = "fuse" in inner or recipe.optimizer.startswith("fused")
        return not has_fuse and "master_weights" not in storage.options
    if name == "apply_if_finite" and recipe.optimizer == "direction" and recipe.is_injected:
        return storage.dtype == "float32"  # Optax's float32 rate widens only one of its branches.
    if name in WINDOWS and inner & WINDOWS:  # Four calls would then make only one step.
        return False
    return name != "loss scale" or name not in inner


@st.composite
def recipes(draw):
    storage = draw(st.sampled_from(list(STORAGES)))
    names = [name for name in OPTIMIZERS if storage != "3 bytes" or name in TAKE_4_BITS]
    recipe = Recipe(draw(st.sampled_from(names)), storage, draw(st.booleans()), draw(st.booleans()))
    for _ in range(draw(st.sampled_from([1, 2, 3, 0]))):
        name = draw(st.sampled_from([name for name in WRAPPERS if _can_wrap(name, recipe)]))
        recipe = dataclasses.replace(recipe, wrappers=(*recipe.wrappers, name))
    return recipe
