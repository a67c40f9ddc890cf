"""Every format survives a checkpoint, and states that earlier releases stored still open."""

import functools
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from optax_ext import interop
from tests.helpers import assert_identical, assert_same_up_to_ties, wide
from tests.state import stored_nnx
from tests.state.stored_states import FOLDER, OPTIMIZERS, begin, resume, tree

EACH_FORMAT = pytest.mark.parametrize("name", OPTIMIZERS)


def fresh(tx, params):
    return {"params": params, "state": tx.init(params)}


def on_mesh(devices, spec):
    mesh = jax.make_mesh(
        (devices,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:devices]
    )
    return jax.device_put(tree(0), {"w": NamedSharding(mesh, spec), "b": NamedSharding(mesh, P())})


def opened(tx, data):
    return serialization.from_bytes({"saved": fresh(tx, tree(0)), "later": tree(0)}, data)


@functools.cache
def continued_on_xla(name, data):
    tx = OPTIMIZERS[name](backend="xla")
    return resume(tx, opened(tx, data)["saved"])


# The releases that stored these rounded otherwise. This is how far two steps may then differ, as a
# share of their length. In 3 bytes, the release itself differs by 0.16 under another seed.
ROUNDED_OTHERWISE = {"fused_5_bytes": 0.1, "adamw_3_bytes": 0.25, "adamw_wide_blocks": 0.25}


def share_apart(found, expected, *, start):
    found, expected, start = (wide(x["w"]) for x in (found, expected, start))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - start)


def assert_continues(name, found, expected, *, start):
    if name in ROUNDED_OTHERWISE:
        assert share_apart(found, expected, start=start) < ROUNDED_OTHERWISE[name]
    else:
        assert_same_up_to_ties(found, expected)


@EACH_FORMAT
def test_a_stored_state_opens_and_continues_on_any_backend(name, backend):
    tx = OPTIMIZERS[name](**backend)
    data = (FOLDER / f"{name}.msgpack").read_bytes()
    stored = opened(tx, data)
    assert_identical(
        serialization.to_state_dict(stored["saved"]), serialization.msgpack_restore(data)["saved"]
    )
    later = resume(tx, stored["saved"])
    assert_same_up_to_ties(later, continued_on_xla(name, data))


@pytest.mark.usefixtures("noise_of_the_releases")
def test_with_the_same_noise_each_stored_run_continues_as_in_its_release():
    for name, make in OPTIMIZERS.items():
        stored = opened(make(), (FOLDER / f"{name}.msgpack").read_bytes())
        later = resume(make(), stored["saved"])["params"]
        assert_continues(name, later, stored["later"], start=stored["saved"]["params"])


def test_stored_4_bit_codes_mean_what_they_meant_to_their_release():
    tx, exact = OPTIMIZERS["adamw_3_bytes"](), optax_ext.adamw(0.01)
    stored = opened(tx, (FOLDER / "adamw_3_bytes.msgpack").read_bytes())
    params, state = stored["saved"]["params"], stored["saved"]["state"]
    later = resume(exact, {"params": params, "state": interop.convert(state, tx, exact, params)})
    masters = optax_ext.get_masters(exact, later["state"], later["params"])
    # Two seeds are 0.16 apart, so each is 0.16 / √2 from the run that does not round.
    assert share_apart(stored["later"], masters, start=params) < 0.12


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.*.pickle")), ids=lambda path: path.stem)
def test_a_pickle_of_each_release_holds_the_whole_state(path):
    name = path.name.partition(".")[0]
    stored = opened(OPTIMIZERS[name](), (FOLDER / f"{name}.msgpack").read_bytes())
    assert_identical(pickle.loads(path.read_bytes()), stored["saved"])


@pytest.mark.parametrize("name", stored_nnx.NAMES)
@pytest.mark.usefixtures("noise_of_the_releases")
@pytest.mark.every_version
def test_a_stored_nnx_run_opens_in_each_way_and_continues(name):
    stored = serialization.msgpack_restore((FOLDER / f"nnx_{name}.msgpack").read_bytes())
    run = stored_nnx.fresh(name)
    saved = nnx.state(run)
    nnx.replace_by_pure_dict(
        saved, serialization.from_state_dict(nnx.to_pure_dict(saved), stored["saved"])
    )
    assert_identical(jax.tree.leaves(saved), jax.tree.leaves(stored["saved"]))
    through_orbax = ocp.StandardCheckpointer().restore(FOLDER / f"nnx_{name}", nnx.state(run))
    for other in (through_orbax, pickle.loads((FOLDER / f"nnx_{name}.pickle").read_bytes())):
        assert_identical(nnx.to_pure_dict(other), nnx.to_pure_dict(saved))
    nnx.update(run, saved)
    stored_nnx.advance(run, 3, 4)
    later = nnx.to_pure_dict(nnx.state(run["model"]))
    assert_continues(name, later, stored["later"], start=stored["saved"]["model"])


@EACH_FORMAT
def test_flax_serialization_round_trips(name):
    tx = OPTIMIZERS[name]()
    saved = begin(tx)
    loaded = serialization.from_bytes(fresh(tx, tree(0)), serialization.to_bytes(saved))
    assert_identical(loaded, saved)
    assert_identical(resume(tx, loaded), resume(tx, saved))


@EACH_FORMAT
def test_orbax_round_trips_onto_another_mesh(name, tmp_path):
    tx = OPTIMIZERS[name]()
    saved, target = resume(tx, fresh(tx, on_mesh(8, P("x")))), fresh(tx, on_mesh(4, P(None, "x")))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        loaded = checkpointer.restore(tmp_path / "checkpoint", target)
    assert_identical(loaded, saved)
    assert all(x.sharding.spec[0] is None for x in jax.tree.leaves(loaded) if x.ndim == 2)
    assert all(x.sharding.spec[1] == "x" for x in jax.tree.leaves(loaded) if x.shape == (32, 128))
    continued = resume(tx, loaded)
    moved = jax.device_put(jax.device_get(saved), jax.tree.map(lambda x: x.sharding, target))
    assert_identical(continued, resume(tx, moved))
    # XLA fuses multiplies and adds differently for another shard shape, which can tip a tie.
    assert_same_up_to_ties(continued, resume(tx, saved))


def test_orbax_does_not_cast_one_master_format_into_another(tmp_path):
    maker, user = (optax_ext.adam(0.1, master_weights=master) for master in ("int16", "int8"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", maker.init(tree(0)))
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="master_weights"):
            checkpointer.restore(tmp_path / "checkpoint", user.init(tree(0)))


@pytest.mark.parametrize("name", optax_ext.states.__all__)
def test_each_state_is_a_plain_named_tuple(name):
    """Levanter names the arrays of a checkpoint by their fields only then."""
    assert getattr(optax_ext.states, name).__bases__ == (tuple,)
