"""Where and how a drawn transformation trains, and the check that this changes nothing."""

import contextlib
import dataclasses
import functools
import math
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_ext
from pallas_kernels.tasks.memory import in_device_memory, on_host_like
from tests.blindness import blind_to
from tests.combinations import losses
from tests.combinations.holders import HOLDERS, SPECS
from tests.combinations.losses import SHAPES
from tests.combinations.recipes import LOSS_SCALE, Recipe, batch_weight
from tests.combinations.settings import Setting
from tests.helpers import assert_close, random_tree, wide

GRAD_SCALE = 8.0
FORECAST = 0.04
"""By how much one layer's 2048 random gradients can miss their share of the norm."""
BY_RANK = {len(spec): jax.P(*spec) for spec in SPECS.values()}


class Call(NamedTuple):
    """What a holder needs for one step."""

    recipe: Recipe
    setting: Setting
    batch: dict

    def loss(self, arrays, state):
        setting = self.setting
        value = losses.loss(arrays, self.batch, setting)
        if setting.across == "shards":
            value = jax.lax.psum(value - self._of_the_bias(arrays) / 2, "x")
        elif setting.across == "replicas":
            value = jax.lax.pmean(value + jax.lax.axis_index("x"), "x")
        if self.recipe.has_any("loss scale") and setting.route != "value_and_step":
            value *= optax.tree.get(state, "loss_scale", default=LOSS_SCALE)
        return value * GRAD_SCALE if setting.has_grad_scale else value

    def _of_the_bias(self, arrays):
        """Both devices hold all of it, and so would count it twice."""
        return losses.term(
            arrays["bias"], self.batch["slopes"]["bias"], self.batch["masks"]["bias"]
        )

    def in_its_form(self, grads):
        if not self.setting.is_compact:
            return grads
        if self.setting.gradients == "absent":
            return grads | {"bias": None}
        ids = self.batch["rows"]
        return grads | {"kernel": optax_ext.RowGrad(ids, grads["kernel"][ids])}

    @property
    def extra(self):
        setting = self.setting
        optional = {
            "grad_scale": (setting.has_grad_scale, GRAD_SCALE),
            "found_inf": (setting.mishap == "found_inf", self.batch["is_nan"]),
            "batch_weight": (self.recipe.has_any("weighted"), self.batch["weight"]),
            "per_leaf": (setting.metrics == "per_leaf", True),
        }
        return {name: x for name, (is_given, x) in optional.items() if is_given}


def _homes(run):
    return jax.tree.map(lambda x: x.sharding, run)


def _restored(run, checkpoint):
    if checkpoint == "orbax":
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder) / "run", run)
            checkpointer.wait_until_finished()
            return checkpointer.restore(Path(folder) / "run", run)
    if checkpoint == "pickle":
        loaded = pickle.loads(pickle.dumps(jax.device_get(run)))
    else:  # Flax's msgpack knows the containers of only some holders.
        leaves, structure = jax.tree.flatten(run)
        data = serialization.to_bytes(jax.tree.leaves(run))
        loaded = structure.unflatten(serialization.from_bytes(leaves, data))
    return jax.tree.map(jax.device_put, loaded, _homes(run))


def _with_some_on_host(run, which):
    def moved(path, x):
        is_state = "state" in jax.tree_util.keystr(path[:1])
        is_moved = x.ndim and (is_state or which == "weights and state")
        return jax.device_put(x, on_host_like(x.sharding)) if is_moved else x

    return jax.tree.map_with_path(moved, run)


def _kinds(run):
    return jax.tree.map(lambda x: (x.shape, x.dtype.name, x.sharding.memory_kind), run)


def _start(recipe):
    arrays = random_tree(SHAPES, scale=0.05)
    if recipe.is_slow:  # So that all have the same last digit.
        arrays = jax.tree.map(lambda x: jnp.sign(x) * 0.09 + x / 8, arrays)
    return optax.tree.cast(arrays, recipe.dtype)


def _batches(setting, calls, place):
    def batch(number):
        own = place(losses.batch(number, setting))
        return own | dict(rows=losses.rows_of(number), weight=batch_weight(number), is_nan=False)

    cycle = [batch(number) for number in range(min(calls, math.lcm(12, setting.period)))]
    batches = [cycle[number % len(cycle)] for number in range(calls)]
    if setting.mishap:
        slopes = jax.tree.map(lambda x: x * np.float32("nan"), batches[0]["slopes"])
        masks = jax.tree.map(jnp.ones_like, slopes)
        batches.insert(1, batches[0] | dict(slopes=slopes, masks=masks, is_nan=True))
    return batches


def _mesh(across):
    if across in (None, "vmap"):
        return None
    kind = jax.sharding.AxisType.Explicit if across == "explicit" else jax.sharding.AxisType.Auto
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))


def _mapped(advance, setting):
    across = setting.across

    def specs(tree):
        is_split = across == "shards"
        return jax.tree.map(lambda x: BY_RANK.get(jnp.ndim(x) * is_split, jax.P()), tree)

    def on_shards(run, batch):
        in_specs, out_specs = specs((run, batch)), (specs(run), jax.P())
        return jax.shard_map(advance, in_specs=in_specs, out_specs=out_specs)(run, batch)

    def on_copies(run, batch):
        copies = jax.tree.map(lambda x: jnp.stack([x, x]), run)
        # The manual asks for this `jit`, within which an update can be followed.
        inner = jax.jit(advance) if setting.route == "update" else advance
        return jax.tree.map(lambda x: x[1], jax.vmap(inner, (0, None))(copies, batch))

    return {"shards": on_shards, "replicas": on_shards, "vmap": on_copies}.get(across, advance)


def trained(make_tx, recipe, setting, *, dtype, calls):
    """The exact weights at the end, and the metrics of the first calls."""
    mesh, homes = _mesh(setting.across), {}
    if mesh and setting.across != "replicas":
        homes = {rank: jax.NamedSharding(mesh, spec) for rank, spec in BY_RANK.items()}

    def place(tree):
        return jax.tree.map(lambda x: jax.device_put(x, homes.get(x.ndim)), tree)

    arrays = place(optax.tree.cast(_start(recipe), dtype))
    batches = _batches(setting, calls, place)
    told = BY_RANK if setting.across == "shards" else homes
    shardings = functools.partial(jax.tree.map, lambda x: told.get(x.ndim))
    tx = make_tx(shardings)
    holder = HOLDERS[setting.holder](
        optax_ext.with_shardings(tx, shardings) if setting.across == "shards" else tx
    )

    def advance(run, batch):
        return holder.advance(run, Call(recipe, setting, batch))

    step = jax.jit(_mapped(advance, setting), donate_argnums=[0] * setting.donates)
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        run = holder.start(arrays)
        run = _with_some_on_host(run, setting.on_host) if setting.on_host else run
        structure, kinds, logged = jax.tree.structure(run), _kinds(run), []
        for number, batch in enumerate(batches):
            if number == 3 and setting.checkpoint:
                run = _restored(run, setting.checkpoint)
            run, metrics = jax.block_until_ready(step(run, batch))
            logged += metrics if number < 4 else []
        assert jax.tree.structure(run) == structure
        if not recipe.has_any("MultiSteps"):  # It widens its sum by itself.
            assert _kinds(run) == kinds
        return jax.tree.map(wide, holder.masters(in_device_memory(run))), logged


class _Start(NamedTuple):
    """Compares two ends of runs from these weights."""

    arrays: dict

    def _travelled(self, end, names):
        return np.concatenate([(end[name] - self.arrays[name]).ravel() for name in names])

    def assert_near(self, found, expected, share):
        for name in self.arrays:
            travelled = np.linalg.norm(self._travelled(expected, [name]))
            assert np.linalg.norm(found[name] - expected[name]) <= share * travelled, name

    def distance(self, found, expected):
        """As a share of the expected one, and along it, so that rounding averages out."""
        own, way = (self._travelled(x, self.arrays) for x in (found, expected))
        return own @ way / (way @ way)


def _check_metrics(found, simple, setting):
    for number, (own, expected) in enumerate(zip(found, simple, strict=True)):
        assert own["skipped"] == (number == 1 and bool(setting.mishap))
        if not own["skipped"]:
            assert_close(own["grad_norm"], expected["grad_norm"], rtol=0.01)
            assert_close(own.get("learning_rate"), expected.get("learning_rate"))


def check(draw):
    recipe, setting = draw
    run = functools.partial(trained, recipe=recipe, calls=draw.calls)
    with blind_to(setting.blind_to) if setting.blind_to else contextlib.nullcontext():
        found, metrics = run(recipe.ours, setting=setting, dtype=recipe.dtype)
    plainest = Setting(setting.gradients, setting.period)
    expected, _ = run(lambda _: recipe.plain(), setting=plainest, dtype="float32")

    start = jax.tree.map(wide, _start(recipe))
    if setting.is_compact and setting.gradients == "absent":
        np.testing.assert_array_equal(found["bias"], start.pop("bias"))
    elif setting.gradients == "absent" and recipe.may_round_weights:
        del start["bias"]  # It only decays, by less than its rounding.
    start = _Start(start)
    if recipe.is_slow:
        ends = [found]
        if setting.route == "update" and recipe.may_round_weights:
            # Such a master knows no later factor, and runs up to half a digit ahead of its weight.
            ends.append(jax.tree.map(lambda x: wide(x.astype(recipe.dtype)), found))
        miss = min(abs(start.distance(x, expected) - 1) for x in ends)
        assert miss <= (0.1 if recipe.storage == "3 bytes" else 0.04), miss
    if recipe.is_slow and not setting.metrics:
        return

    route = "update" if setting.route == "update" else "step"
    plain = dataclasses.replace(
        plainest, route=route, mishap=setting.mishap, metrics=setting.metrics
    )
    simple, simple_metrics = run(recipe.ours, setting=plain, dtype=recipe.dtype)
    _check_metrics(metrics, simple_metrics, setting)
    if not recipe.is_slow:
        # A last bit can tip a rounding, which moves a few elements by a whole code.
        rounds_alike = setting.sum == "apply_updates" and setting.across != "shards"
        error = recipe.error / 4 if rounds_alike else recipe.error
        start.assert_near(found, simple, recipe.error + FORECAST if draw.may_forecast else error)
        start.assert_near(simple, expected, recipe.error)
