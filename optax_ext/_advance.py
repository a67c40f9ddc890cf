"""One step of all leaves, compiled as a whole: scalars first, then one pass over each leaf."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec

from optax_ext import _norm
from optax_ext._leaf import Leaf, by_placement, from_results, to_task
from optax_ext._options import Options
from optax_ext._state import LEAF_COUNT
from optax_ext.formats.bits import scramble
from optax_ext.formats.floats import widened
from pallas_kernels import dispatch, sharding
from pallas_kernels.task import ENABLED, Arrays, Scalars


class Counters(NamedTuple):
    """The scalar state. `own` has an entry for each leaf that is updated."""

    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    tallies: Arrays
    own: list[Arrays]


def _gradient_scalars(
    options: Options, leaves: Sequence[Leaf], inputs: Scalars, flags: Sequence[Any]
) -> Scalars:
    """What unscales, clips and negates the gradients, and whether the step takes place."""
    scalars = {"grad_factor": 1 / inputs["grad_scale"]} if "grad_scale" in inputs else {}
    go = [~flag.astype(bool) for flag in flags]
    clips = "clip_norm" in inputs
    if leaves and (clips or options.skip_nonfinite):
        sums = _norm.sums_of_squares(leaves, options.request, with_plain=clips)
        if clips:
            scalars = _norm.clipping(sums, inputs["clip_norm"], inputs.get("grad_scale", 1.0))
        if options.skip_nonfinite:
            go += [jnp.isfinite(sums["shrunk"]), jnp.isfinite(scalars.get("grad_factor", 1.0))]
    if options.maximize:
        scalars["grad_factor"] = -scalars.get("grad_factor", jnp.float32(1))
    return scalars | ({ENABLED: functools.reduce(jnp.logical_and, go)} if go else {})


def _rule_scalars(
    options: Options, hyper: Scalars, counters: Counters, dtype: Any
) -> tuple[Scalars, Counters]:
    """The rule's scalars, and the counters after a step that takes place."""
    number = count = jnp.asarray(optax.safe_increment(counters.count))
    tallies = counters.tallies
    if options.per_leaf_count:
        if not counters.own:
            return {}, counters._replace(count=count)
        tallies = jax.tree.map(lambda *own: jnp.stack(own), *counters.own)
        number = jnp.asarray(optax.safe_increment(tallies.pop(LEAF_COUNT)))
    wide = {name: x.astype(dtype) for name, x in tallies.items()}
    scalars, new = options.rule.scalars(hyper, number.astype(dtype), wide)
    tallies = {name: new[name].astype(old.dtype) for name, old in tallies.items()}
    if not options.per_leaf_count:
        return scalars, counters._replace(count=count, tallies=tallies)
    columns = {name: jnp.unstack(x) for name, x in (tallies | {LEAF_COUNT: number}).items()}
    own = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return scalars, counters._replace(count=count, own=own)


def _rate_scalars(options: Options, inputs: Scalars) -> Scalars:
    scalars = {}
    if "learning_rate" in inputs:
        scalars["rate"] = inputs["learning_rate"] * inputs.get("lr_scale", 1)
    if "weight_decay" in inputs:
        name = "decoupled_decay" if options.decoupled else "l2_decay"
        scalars[name] = inputs["weight_decay"]
        if "mask" in inputs:
            scalars["mask"] = inputs["mask"]
    return scalars


def _update_shards(
    leaves: Sequence[Leaf], scalars: Scalars, *, options: Options, rows: Sequence[int], fused: bool
) -> list[Arrays]:
    if "noise_key" in scalars:
        # The noise hashes key + index, so this makes each shard's indices global.
        shards = {row: (leaf.runs_on, leaf.shape) for row, leaf in zip(rows, leaves, strict=True)}
        keys = scalars["noise_key"]
        scalars = scalars | {"noise_key": keys + sharding.origins(shards, len(keys))}
    work = [
        to_task(options, leaf, scalars, row, fused=fused)
        for row, leaf in zip(rows, leaves, strict=True)
    ]
    results = dispatch.run([task for task, _ in work], scalars, options.request)
    return [
        from_results(options, leaf, ids, result, scalars.get(ENABLED))
        for leaf, (_, ids), result in zip(leaves, work, results, strict=True)
    ]


def _update_leaves(
    options: Options, leaves: Sequence[Leaf], scalars: Scalars, *, fused: bool
) -> list[Arrays]:
    results: dict[int, Arrays] = {}
    for placement, rows in by_placement(leaves):
        group = [leaves[row] for row in rows]
        written = [[name for name in leaf.arrays if name != "param"] for leaf in group]
        out_specs = [
            {name: leaf.spec_of(name) for name in [*names, "param" if fused else "update"]}
            for leaf, names in zip(group, written, strict=True)
        ]
        in_specs = [leaf.specs() for leaf in group], PartitionSpec()
        local = functools.partial(_update_shards, options=options, rows=rows, fused=fused)
        new = sharding.on_shards(local, placement, (group, scalars), in_specs, out_specs)
        results.update(zip(rows, new, strict=True))
    return [results[row] for row in range(len(leaves))]


@functools.partial(jax.jit, static_argnums=1)
def _difference(pair: tuple[jax.Array, jax.Array], dtype: Any) -> jax.Array:
    new, old = (x.astype(widened(x.dtype)) for x in pair)
    return (new - old).astype(dtype)


@functools.partial(jax.jit, static_argnames=("options", "fused"))
def advance(
    options: Options,
    leaves: list[Leaf],
    counters: Counters,
    hyper: dict[str, Any],
    inputs: dict[str, Any],
    skip_flags: list[Any],
    *,
    fused: bool,
) -> tuple[list[Arrays], Counters, Scalars]:
    """Each leaf's new stored arrays and "update", with "param" too if `fused`; and new counters.

    `hyper` is for the rule. In `inputs`, "lr_scale" and "mask" have one value for each leaf.
    """
    dtype = np.result_type(np.float32, *{leaf.formats.working_dtype for leaf in leaves})
    seed = inputs["seed"].astype(jnp.int32)
    hyper = {name: jnp.asarray(x, dtype) for name, x in hyper.items()}
    inputs = {name: jnp.asarray(x, dtype) for name, x in inputs.items() if name != "seed"}

    scalars, advanced = _rule_scalars(options, hyper, counters, dtype)
    scalars |= _rate_scalars(options, inputs) | _gradient_scalars(
        options, leaves, inputs, skip_flags
    )
    if any(leaf.is_noisy(options, moves_weight="rate" in scalars) for leaf in leaves):
        positions = np.array([leaf.position for leaf in leaves], np.int32)
        scalars["noise_key"] = scramble(scramble(scramble(seed) + advanced.count) + positions)

    results = _update_leaves(options, leaves, scalars, fused=fused)
    if fused:
        for leaf, result in zip(leaves, results, strict=True):
            result["update"] = _difference(
                (result["param"], leaf.arrays["param"]), leaf.update_dtype
            )
    if ENABLED in scalars:
        passed = counters._replace(skipped=optax.safe_increment(counters.skipped))
        advanced = jax.tree.map(functools.partial(jnp.where, scalars[ENABLED]), advanced, passed)
    return results, advanced, scalars
