"""Warns when a chain alters the updates of 16-bit weights, which then lose their small steps.

A rehearsal marks each update as it leaves our transformation. The marks are then followed through
the traced program, since a wrapper may hand an update on through a `cond` or a `jit`.
"""

import enum
import warnings
from collections.abc import Sequence

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params


class Fate(enum.IntEnum):
    """What a value has to do with a marked update. Where two meet, the greater prevails."""

    UNRELATED = 0
    INTACT = 1
    ALTERED = 2


def marked(update: jax.Array, *, aims_at_weight: bool) -> jax.Array:
    return checkpoint_name(update, f"optax_ext {Fate.INTACT if aims_at_weight else Fate.ALTERED}")


def _hands_on(equation: JaxprEqn, flags: set[object]) -> bool:
    """`optax.MultiSteps` hands an update on by multiplying it with a flag."""
    name, inputs = (
        equation.primitive.name,
        [x for x in equation.invars if not isinstance(x, Literal)],
    )
    return name in ("select_n", "convert_element_type") or (
        name == "mul" and bool(flags & {*inputs})
    )


def _follow(jaxpr: Jaxpr, inputs: Sequence[Fate]) -> list[Fate]:
    fates = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
    flags: set[object] = set()

    def of(variables: Sequence[object]) -> list[Fate]:
        return [Fate(0 if isinstance(x, Literal) else fates.get(x, 0)) for x in variables]

    for equation in jaxpr.eqns:
        given, name = of(equation.invars), equation.primitive.name
        fate = max(given, default=Fate.UNRELATED)
        results = [fate if not fate or _hands_on(equation, flags) else Fate.ALTERED] * len(
            equation.outvars
        )
        if name == "name" and equation.params["name"].startswith("optax_ext"):
            results = [Fate(int(equation.params["name"][-1]))]
        elif name in ("cond", "jit"):
            branches = (_follow(inner, given) for inner in jaxprs_in_params(equation.params))
            results = list(map(max, zip(*branches, strict=True)))
        elif name == "convert_element_type" and equation.invars[0].aval.dtype == bool:
            flags.update(equation.outvars)
        fates.update(zip(equation.outvars, results, strict=True))
    return of(jaxpr.outvars)


def warn_if_frozen(rehearsal: Jaxpr, paths: Sequence[str]) -> None:
    """The rehearsal's results are the final updates of the 16-bit leaves at `paths`."""
    fates = zip(paths, _follow(rehearsal, []), strict=True)
    if frozen := [path for path, fate in fates if fate == Fate.ALTERED]:
        warnings.warn(
            f"{len(frozen)} 16-bit weights, such as {frozen[0]}, get their last update from a "
            "transformation that keeps no master weights, so their small steps are lost. Put an "
            "optax_ext optimizer with a learning rate last, or wrap the chain in optax_ext.fuse.",
            stacklevel=2,
        )
