"""Where and how a drawn transformation trains, and the check that this changes nothing."""

import contextlib
import dataclasses
import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization
from hypothesis import strategies as st

from pallas_kernels.places import on_host_like
from tests.combinations.holders import HOLDERS, SPECS
from tests.combinations.recipes import LOSS_SCALE, STORAGES
from tests.helpers import random_tree, wide

SHAPES = {"bias": (64,), "kernel": (48, 128), "stack": (3, 32, 64)}
ROUTES = ("update", "step", "step_with_metrics", "value_and_step")
MESHES = {"automatic": jax.sharding.AxisType.Auto, "explicit": jax.sharding.AxisType.Explicit}
# What the loss does to the stack before it scans over it. None stands for no scan.
LAYOUTS = {
    "scanned": lambda stack: stack,
    "regrouped": lambda stack: stack.reshape(3, 1, *stack.shape[1:]),
    "transposed": lambda stack: stack.swapaxes(1, 2),
    "axis 1": lambda stack: stack.swapaxes(0, 1),
    "unscanned": None,
}


@dataclasses.dataclass(frozen=True)
class Setting:
    holder: str = "dicts"
    mesh: str | None = None
    is_on_host: bool = False
    route: str = "update"
    checkpoint: str | None = None
    has_nan: bool = False
    layout: str = "scanned"


def _can_be_scanned(setting):
    """JAX refuses a scan over an axis that an explicit mesh splits."""
    return (setting.layout, setting.mesh) != ("axis 1", "explicit")


def settings_for(recipe):
    # Optax cannot keep a sum of its own in host memory.
    can_use_host = "MultiSteps" not in recipe.wrappers
    return st.builds(
        Setting,
        holder=st.sampled_from(list(HOLDERS)),
        mesh=st.sampled_from([None, *MESHES]),
        is_on_host=st.sampled_from([False, False, can_use_host]),
        route=st.sampled_from([*ROUTES, "value_and_step"]),  # It has the most ways to go wrong.
        checkpoint=st.sampled_from([None, "msgpack", "pickle", "orbax"]),
        has_nan=st.sampled_from([False, recipe.skips_a_nan]),
        layout=st.sampled_from(list(LAYOUTS)),
    ).filter(_can_be_scanned)


def loss(arrays, slopes, scale, layout):
    """Its gradient is elementwise, so that no mesh can change its rounding."""

    def term(weight, slope):
        weight = weight.astype(jnp.float32)
        return jnp.sum(weight * (slope + weight / 4))

    if (view := LAYOUTS[layout]) is None:
        return scale * sum(term(arrays[name], slopes[name]) for name in SHAPES)
    layers = view(arrays["stack"]), view(slopes["stack"])
    total, _ = jax.lax.scan(lambda total, layer: (total + term(*layer), None), 0.0, layers)
    return scale * (total + sum(term(arrays[name], slopes[name]) for name in ("bias", "kernel")))


def _homes(run):
    return jax.tree.map(lambda x: x.sharding, run)


def _restored(run, fresh, checkpoint):
    if checkpoint == "orbax":
        with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder) / "run", run)
            checkpointer.wait_until_finished()
            return checkpointer.restore(Path(folder) / "run", fresh)
    if checkpoint == "pickle":
        loaded = pickle.loads(pickle.dumps(jax.device_get(run)))
    else:  # Flax's msgpack knows the containers of only some holders.
        leaves, structure = jax.tree.flatten(fresh)
        data = serialization.to_bytes(jax.tree.leaves(run))
        loaded = structure.unflatten(serialization.from_bytes(leaves, data))
    return jax.tree.map(jax.device_put, loaded, _homes(run))


def _with_state_on_host(run):
    def moved(path, x):
        is_state = "state" in jax.tree_util.keystr(path[:1])
        return jax.device_put(x, on_host_like(x.sharding)) if is_state and x.ndim else x

    return jax.tree.map_with_path(moved, run)


def _kinds(run):
    return jax.tree.map(lambda x: (x.shape, x.dtype.name, x.sharding.memory_kind), run)


def _start(dtype):
    return random_tree(SHAPES, dtype, scale=0.05)


def trained(make_tx, recipe, setting, *, dtype):
    """The exact weights after four calls."""
    arrays, context, by_rank = _start(STORAGES[recipe.storage].dtype), contextlib.nullcontext(), {}
    arrays = {name: x.astype(dtype) for name, x in arrays.items()}
    batches = [jax.device_get(random_tree(SHAPES, seed=seed)) for seed in (1, 2, 3, 4)]
    if setting.has_nan:
        batches.insert(1, jax.tree.map(lambda x: x * np.float32("nan"), batches[0]))
    if setting.mesh:
        mesh = jax.make_mesh((2,), ("x",), (MESHES[setting.mesh],), devices=jax.devices("cpu"))
        homes = {name: jax.NamedSharding(mesh, jax.P(*spec)) for name, spec in SPECS.items()}
        arrays, context = jax.device_put(arrays, homes), jax.set_mesh(mesh)
        batches = [jax.device_put(batch, homes) for batch in batches]
        by_rank = {len(home.spec): home for home in homes.values()}
    tx = make_tx(lambda params: jax.tree.map(lambda x: by_rank.get(x.ndim), params))
    holder = HOLDERS[setting.holder](tx)
    scale = LOSS_SCALE if "loss scale" in recipe.wrappers else 1

    def advance(run, batch):
        return holder.advance(run, lambda x: loss(x, batch, scale, setting.layout), setting.route)

    with context:
        run = holder.start(arrays)
        run = _with_state_on_host(run) if setting.is_on_host else run
        fresh, step = run, jax.jit(advance)
        for number, batch in enumerate(batches):
            if number == 3 and setting.checkpoint:
                run = _restored(run, fresh, setting.checkpoint)
            run = step(run, batch)
        assert jax.tree.structure(run) == jax.tree.structure(fresh)
        if "MultiSteps" not in recipe.wrappers:  # It widens its sum by itself.
            assert _kinds(run) == _kinds(fresh)
        return jax.tree.map(wide, holder.masters(run))


def _assert_near(found, expected, start, share):
    for name in SHAPES:
        travelled = np.linalg.norm(expected[name] - wide(start[name]))
        assert np.linalg.norm(found[name] - expected[name]) <= share * travelled, name


def check(recipe, setting):
    storage = STORAGES[recipe.storage]
    start = _start(storage.dtype)
    found = trained(recipe.ours, recipe, setting, dtype=storage.dtype)
    simple = trained(recipe.ours, recipe, Setting(has_nan=setting.has_nan), dtype=storage.dtype)
    # A last bit can tip a rounding, which moves a few elements by a whole code.
    _assert_near(found, simple, start, recipe.error / 4)
    expected = trained(lambda _: recipe.plain(), recipe, Setting(), dtype="float32")
    _assert_near(simple, expected, start, recipe.error)
