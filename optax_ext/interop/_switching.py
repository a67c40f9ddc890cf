"""Carries a leaf's history from one algorithm to another: Muon, Adam and AMSGrad."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._src.inputs.dtypes import widened
from optax_ext._src.inputs.trees import Name
from optax_ext.interop._history import MUONS_SLOTS, History, Run

Slots = Mapping[Name, Sequence[str]]
"""The moments that the new transformation keeps for each leaf."""
Rates = Mapping[Name, Mapping[str, float]]
"""Each leaf's decay rates, as far as they are known. Muon's momentum counts as `b1`."""
_ADAMS_USUAL = {"b1": 0.9, "b2": 0.999}
_MUONS_USUAL = {"b1": 0.95}


class _Gains(NamedTuple):
    """What the square of a moving mean keeps of a steady gradient's square, and of noise's."""

    steady: float
    noise: float

    @classmethod
    def of(cls, decay: float, count: int) -> "_Gains":
        noise = (1 - decay) / (1 + decay) * (1 - decay ** (2 * count))
        return cls(steady=(1 - decay**count) ** 2, noise=noise)


def _steady_share(run: Run, rates: Rates) -> float:
    """How much of the gradients' squares is steady, in the leaves that have both moments.

    Too low an estimate only shortens the steps. So it leaves out two standard errors, and without
    such a leaf it is 0.
    """
    shares = []
    for name, history in run.items():
        if "nu" not in history.moments or history.updates < 2:
            continue
        own = {**_ADAMS_USUAL, **rates.get(name, {})}
        gains = _Gains.of(own["b1"], history.updates)
        mu, nu = (jnp.abs(history.moments[slot]).astype(jnp.float32) for slot in ("mu", "nu"))
        ratios, is_seen = mu**2 / nu * (1 - own["b2"] ** history.updates), nu > 0
        error = jnp.std(ratios, where=is_seen) / jnp.sqrt(is_seen.sum())
        ratio = float(jnp.maximum(jnp.mean(ratios, where=is_seen) - 2 * error, 0))
        if ratio >= 0 and gains.steady > gains.noise:
            shares.append((ratio - gains.noise) / (gains.steady - gains.noise))
    return min(max(statistics.median(shares or [0.0]), 0.0), 1.0)


def _smoothed(squares: jax.Array) -> jax.Array:
    """The mean square, times a factor for each row, each column and each layer of a stack."""
    mean = jnp.mean(squares)
    result = mean
    for axis in range(squares.ndim):
        others = [other for other in range(squares.ndim) if other != axis]
        result = result * jnp.where(mean > 0, jnp.mean(squares, others, keepdims=True) / mean, 0)
    return result


def _second_moment(history: History, *, momentum: float, b2: float, steady: float) -> jax.Array:
    """The `nu` that Adam would have had, as far as Muon's momentum tells of the gradients' size."""
    mu = jnp.asarray(history.moments["mu"])
    squares = mu.astype(widened(mu.dtype)) ** 2
    gains = _Gains.of(momentum, max(history.updates, 1))
    gain = steady * gains.steady + (1 - steady) * gains.noise
    # One element's momentum tells of its steady part, but is a single draw of its noise.
    steady_part = steady * squares
    noise_part = (1 - steady) * _smoothed(squares)
    return (steady_part + noise_part) / gain * (1 - b2**history.updates)


def leaving_muon(run: Run, slots: Slots) -> list[Name]:
    return [k for k, x in run.items() if list(x.moments) == MUONS_SLOTS and "nu" in slots[k]]


def out_of_muon(run: Run, leaving: Sequence[Name], *, old: Rates, new: Rates) -> Run:
    result, steady = dict(run), _steady_share(run, old)
    for name in leaving:
        momentum = {**_MUONS_USUAL, **old.get(name, {})}["b1"]
        b2 = {**_ADAMS_USUAL, **new.get(name, {})}["b2"]
        nu = _second_moment(run[name], momentum=momentum, b2=b2, steady=steady)
        result[name] = dataclasses.replace(run[name], moments=run[name].moments | {"nu": nu})
    return result


def into_muon(run: Run, slots: Slots) -> Run:
    """Muon has no bias correction, so a leaf's own count no longer matters."""
    return run | {
        name: History({"mu": x.moments["mu"]}, updates=x.steps, steps=x.steps)
        for name, x in run.items()
        if "mu" in x.moments and list(slots[name]) == MUONS_SLOTS
    }


def with_maximum(history: History, slots: Sequence[str], *, like_optax: bool) -> History:
    """The history with or without AMSGrad's maximum, as the slots need it."""
    moments = {slot: x for slot, x in history.moments.items() if slot != "nu_max" or slot in slots}
    if "nu_max" not in slots or "nu" not in moments or "nu_max" in moments:
        return dataclasses.replace(history, moments=moments)
    like_optax = history.like_optax if moments["mu"].dtype.kind == "c" else like_optax
    return dataclasses.replace(
        history, moments=moments | {"nu_max": moments["nu"]}, like_optax=like_optax
    )
