"""Between this library's own settings."""

import dataclasses
from typing import Any

import optax

from optax_ext.interop._chains import carry_over
from optax_ext.interop._own import Fresh, read


def convert(
    state: Any,
    old_tx: optax.GradientTransformation,
    new_tx: optax.GradientTransformation,
    params: Any,
) -> Any:
    """Turns a state of `old_tx` into one of `new_tx`, which has other options.

    Narrower storage is rounded to nearest. A new AMSGrad maximum starts at `nu`.
    """
    fresh, run = Fresh(new_tx, params), read(state, old_tx, params)
    for name in run.keys() & fresh.optimizers.keys():
        moments = dict(run[name].moments)
        maximum = moments.pop("nu_max", None)
        like_optax = run[name].like_optax
        if "nu_max" in fresh.slots(name) and "nu" in moments:
            if maximum is None and moments["mu"].dtype.kind != "c":
                like_optax = fresh.optimizers[name].options.rule.couples_complex_parts
            moments["nu_max"] = moments["nu"] if maximum is None else maximum
        run[name] = dataclasses.replace(run[name], moments=moments, like_optax=like_optax)
    return carry_over(state, fresh.filled(run), run)
