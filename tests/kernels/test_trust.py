"""Under "auto", a kernel that fails or miscomputes costs one warning, and never the run."""

import contextlib
import functools
import os
import subprocess
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.linen import fp8_ops
from jax.interpreters import partial_eval
from llvmlite import binding

import optax_ext
import optax_ext.flax
from benchmarks.compiled import abstract, kernels, lower
from pallas_kernels.backends import interface
from pallas_kernels.backends.cpu import backend as cpu
from pallas_kernels.backends.cpu import ffi, instructions, machine
from pallas_kernels.running import dispatch, proof, trust
from pallas_kernels.running.dispatch import Request
from pallas_kernels.tasks.task import Task, Tile
from pallas_kernels.tracing import jaxprs, tracers, update_tracer
from pallas_kernels.tracing.target import Target
from tests.helpers import assert_close, backend_options, train

pytestmark = pytest.mark.every_version
PARAMS = np.ones((3, 50), np.float32)
FRONT_ENDS = {
    "adam": lambda **how: optax_ext.adam(0.1, clip_norm=99.0, **how),
    "fuse": lambda **how: optax_ext.fuse(optax.adam(0.1), **how),
    "accumulate": lambda **how: optax_ext.accumulate(optax_ext.adam(0.1, **how), 1),
}


@pytest.fixture(autouse=True)
def _as_in_a_new_process(on_cpu):
    def forget():
        trust.forget()
        machine._source.cache_clear()
        jax.clear_caches()

    forget()
    yield
    forget()


def broken(*args, **kwargs):
    raise RuntimeError("out of order")


def cannot_be_imported(patch):
    patch.setitem(sys.modules, "pallas_kernels.backends.cpu.backend", None)


def cannot_be_traced(patch):
    patch.setattr(machine, "_register", machine._register.__wrapped__)
    patch.setattr(binding, "parse_assembly", broken)


def cannot_be_lowered(patch):
    """It passes the self-check, and then fails deep inside functions that are half written."""
    trust.prove("cpu", Target("cpu", jax.devices("cpu")[0]), forced=True)
    unknown = jax.jit(jax.jit(jaxprs.new_operation("unknown", lambda x: x)))
    run = cpu.run
    patch.setattr(cpu, "run", lambda *args: jax.tree.map(unknown, run(*args)))
    patch.setattr(cpu, "sums", lambda tasks, target: [{"plain": unknown(jnp.float32(0))}])


def miscomputes(patch):
    patch.setitem(instructions._ON_FLOATS, "sqrt", instructions._ON_FLOATS["abs"])


def misadds(patch):
    sums = cpu.sums
    patch.setattr(cpu, "sums", lambda *args: 2 * sums(*args))


FAULTS = {
    cannot_be_imported: "ModuleNotFoundError",
    cannot_be_traced: "out of order",
    cannot_be_lowered: "unknown",
    miscomputes: "self-check.*values of param differ",
    misadds: "self-check.*values of square differ",
}


@pytest.mark.parametrize("explains_first", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_auto_gives_the_right_weights_and_one_warning(fault, explains_first, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"CPU kernel.*{FAULTS[fault]}") as caught:
        for factory in FRONT_ENDS.values():
            if not explains_first:
                assert_close(train(factory(), PARAMS, [PARAMS])[0], 0.9 * PARAMS)
            (leaf,) = optax_ext.explain(factory(), PARAMS).leaves
            assert leaf.backend == "xla"
            assert leaf.reason.partition("; its whole update")[0] in str(caught[0].message)
    assert len(caught) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_forced_kernel_raises(fault, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(Exception, match=f"{FAULTS[fault]}|halted"):
        train(optax_ext.adam(0.1, backend="cpu"), PARAMS, [PARAMS])


@pytest.mark.parametrize("part", ["root", "bitcast", "shift", "bfloat16 store"])
def test_the_self_check_uses_what_the_compact_modes_do(part):
    (task, *_), _ = proof.sample(cpu, Target("cpu"), stacked=True)
    roots = []
    tile = Tile(lambda: jnp.zeros(task.elements["mu"].shape, "int32"))
    tile = tile._replace(root=lambda x: roots.append(x) or x)
    body = jax.make_jaxpr(lambda x: task.body(x, {"rate": 1.0}, tile))(task.elements)
    shifts = [x for x in body.eqns if x.primitive.name.startswith("shift")]
    assert {
        "root": roots,
        "bitcast": "bitcast_convert_type" in str(body),
        "shift": len({x.primitive.name for x in shifts if x.invars[1].aval.ndim}) == 3,
        "bfloat16 store": any(x.dtype == jnp.bfloat16 for x in body.out_avals),
    }[part]


def test_an_error_in_the_input_stays_an_error_and_costs_no_kernel():
    tx = optax_ext.adam(0.1)
    with pytest.raises(ValueError, match="never broadcast"):
        train(tx, PARAMS, [PARAMS.T])
    assert optax_ext.explain(tx, PARAMS).leaves[0].backend == "cpu"


def test_the_self_check_runs_once_whatever_surrounds_the_first_step(monkeypatch):
    verdicts, difference = [], proof.difference
    monkeypatch.setattr(proof, "difference", lambda *args: verdicts.append(difference(*args)))
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[2:4])
    with jax.set_mesh(mesh), jax.enable_x64():
        params = jax.device_put(np.ones((2, 50)), jax.P("x"))
        for factory in FRONT_ENDS.values():
            train(factory(), params, [params])
    assert verdicts == [None]


@pytest.mark.parametrize("fault", [miscomputes, cannot_be_imported, cannot_be_lowered])
def test_any_failure_raises_in_a_job_of_several_processes(fault, monkeypatch):
    fault(monkeypatch)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(RuntimeError, match=r"CPU kernel.*OPTAX_EXT_BACKEND=xla in each"):
        train(optax_ext.adam(0.1), PARAMS, [PARAMS])


@pytest.mark.parametrize("name", ["gpu", "tpu"])
@pytest.mark.parametrize("stacked", [False, True])
def test_the_self_check_passes_on_the_other_kernels(name, stacked):
    target = Target("cpu", interpret=backend_options(name)["interpret"])
    sample = proof.sample(interface.load(name), target, stacked=stacked)
    assert len(sample[0]) == 2
    on_kernel = jax.jit(functools.partial(proof.on_kernel, interface.load(name), target))
    if target.interpret:
        assert proof.difference(on_kernel(*sample), proof.on_xla(*sample)) is None
    else:
        trust.prove(name, Target.of_device(jax.devices()[0], partitioned=False), forced=True)


def test_a_gpu_kernel_that_raises_gives_way_to_xla(compiler, monkeypatch):
    from jax.experimental.pallas import mosaic_gpu

    monkeypatch.setattr(mosaic_gpu, "kernel", broken)
    tx, params = optax_ext.adam(0.1), abstract([(64, 64)], "float32", "h100")
    with pytest.warns(RuntimeWarning, match="GPU kernel failed.*out of order") as caught:
        assert optax_ext.explain(tx, params).leaves[0].backend == "xla"
        trust.forget()
        assert not kernels(lower(optax_ext.step, tx, params).compile())
    assert sum("optax_ext runs on XLA" in str(x.message) for x in caught) == 2


def test_an_untried_compiler_gets_each_distinct_kernel_alone(monkeypatch):
    tried, run = [], cpu.run

    def refuses_one_shape(tasks, scalars, target):
        tried.append([task.shape for task in tasks])
        if tasks[0].shape == (7,):
            return jax.tree.map(
                jax.ffi.ffi_call("missing", jnp.ones(7)), run(tasks, scalars, target)
            )
        return run(tasks, scalars, target)

    trust.prove("cpu", Target("cpu", jax.devices("cpu")[0]), forced=True)
    monkeypatch.setattr(interface, "UNTRIED_COMPILERS", {"cpu"})
    monkeypatch.setattr(cpu, "run", refuses_one_shape)
    tx, params = optax_ext.adam(0.1), [jnp.ones(5), jnp.ones(7), jnp.ones(5)]
    with pytest.warns(RuntimeWarning, match="does not compile.*missing") as caught:
        assert_close(train(tx, params, [params])[0], optax.tree.scale(0.9, params))
    assert (tried, len(caught)) == ([[(5,)], [(7,)], [(5,), (5,)]], 1)
    assert [x.backend for x in optax_ext.explain(tx, params).leaves] == ["cpu", "xla", "cpu"]


@pytest.mark.parametrize(
    "tx",
    [
        *(factory() for factory in FRONT_ENDS.values()),
        optax_ext.accumulate(optax.adam(0.1), 1),
        optax.adam(0.1),
    ],
)
def test_the_switch_turns_every_kernel_off_in_silence(tx, monkeypatch):
    monkeypatch.setenv("OPTAX_EXT_BACKEND", "xla")
    cannot_be_imported(monkeypatch)
    with warnings.catch_warnings(action="error"):
        params, _, metrics = optax_ext.step_with_metrics(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert_close((params, metrics["grad_norm"]), (0.9 * PARAMS, 150**0.5))


def test_the_switch_is_explained_and_checked_and_spares_a_forced_kernel(monkeypatch):
    def explained(**how):
        return optax_ext.explain(optax_ext.adam(0.1, **how), PARAMS).leaves[0]

    monkeypatch.setenv("OPTAX_EXT_BACKEND", "XLA ")
    assert explained().reason == "OPTAX_EXT_BACKEND=xla"
    assert explained(backend="cpu").backend == "cpu"
    monkeypatch.setenv("OPTAX_EXT_BACKEND", "off")
    with pytest.raises(ValueError, match="OPTAX_EXT_BACKEND=off is not supported"):
        explained()


MOVED = """
import jax, jax.extend.core, jax.interpreters.batching, numpy as np, optax, warnings
for name in [x for x in vars(jax.extend.core) if not x.startswith("_")]:
    delattr(jax.extend.core, name)
del jax.interpreters.batching.fancy_primitive_batchers
import optax_ext
from pallas_kernels.tracing import jaxprs, tracers
jaxprs._equation = tracers._producer = lambda x: x.renamed
params = np.ones((300, 300), "float32")
with warnings.catch_warnings(record=True, action="always") as caught:
    for tx in (
        optax.chain(optax.clip(9.0), optax_ext.adam(0.1)),
        optax_ext.accumulate(optax_ext.fuse(optax.adam(0.1), clip_norm=1.0), 1),
    ):
        new, _, metrics = optax_ext.step_with_metrics(tx, params, tx.init(params), params)
        np.testing.assert_allclose(new, 0.9, 1e-5)
        np.testing.assert_allclose(metrics["grad_norm"], 300, 1e-5)
        assert optax_ext.explain(tx, params).leaves[0].backend == "xla"
print(len(caught), caught[0].message)
"""


def test_the_import_and_the_step_survive_a_jax_whose_insides_have_moved():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", MOVED], env=environment, capture_output=True, text=True
    )
    assert result.stdout.startswith("1 optax_ext runs on XLA, because"), result.stderr


@pytest.mark.parametrize("change", ["is gone", "takes other arguments", "is not traced"])
def test_a_changed_tracer_costs_the_kernel_and_one_warning(change, monkeypatch, request):
    class Changed:
        def __init__(self, *, trace, aval, val, line_info, parent):
            pass

    if change == "is gone":
        monkeypatch.delattr(partial_eval, "DynamicJaxprTracer")
    else:
        monkeypatch.setattr(
            partial_eval, "DynamicJaxprTracer", Changed if "not" in change else object
        )
    request.addfinalizer(update_tracer._update_type.cache_clear)
    update_tracer._update_type.cache_clear()
    with pytest.warns(RuntimeWarning, match="our hook into JAX") as caught:
        for factory, route in zip(FRONT_ENDS.values(), ["update", "step", "step"], strict=True):
            assert_close(train(factory(), PARAMS, [PARAMS], route)[0], 0.9 * PARAMS)
    assert len(caught) == 1


@pytest.mark.parametrize("how", ["one device", "mesh"])
def test_the_self_check_runs_on_the_steps_own_device(how, monkeypatch):
    checked, devices = [], jax.devices("cpu")
    monkeypatch.setattr(trust, "_self_check", lambda _, x, stacked: checked.append(x.device))
    mesh = jax.make_mesh((2,), ("x",), devices=devices[1:3])
    with jax.set_mesh(mesh) if how == "mesh" else contextlib.nullcontext():
        params = jax.device_put(PARAMS, jax.P() if how == "mesh" else devices[1])
        train(optax_ext.adam(0.1), params, [params], "update")
    assert checked == [devices[1]]


def test_the_self_check_tries_only_tasks_that_the_kernel_takes(monkeypatch):
    def why_not_for_task(task, scalars, target):
        return "it is stored with another axis first" if task.shape[-1] == 77 else None

    shapes, run = [], cpu.run
    monkeypatch.setattr(cpu, "why_not_for_task", why_not_for_task)
    monkeypatch.setattr(
        cpu, "run", lambda x, *rest: shapes.extend(y.shape for y in x) or run(x, *rest)
    )
    trust.prove("cpu", Target("cpu", jax.devices("cpu")[0]), forced=True, stacked=True)
    assert shapes == [(1, 32, 128)]


LATE = """
import threading, jax, numpy as np, optax_ext
def train():
    threading.main_thread().join()
    tx, params = optax_ext.adam(0.1), np.ones((2, 4), "float32")
    with jax.set_mesh(jax.make_mesh((1,), ("x",))):
        params = jax.device_put(params, jax.P("x"))
        step = jax.jit(lambda params: optax_ext.step(tx, params, tx.init(params), params)[0])
        print("pallas_kernels" in step.lower(params).as_text(), f"{step(params).max():.2f}")
threading.Thread(target=train).start()
"""


def test_a_thread_that_outlives_the_main_one_keeps_the_kernel():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(
        [sys.executable, "-c", LATE], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "True 0.90\n", result.stderr


def test_flaxs_name_for_float8_statistics_is_the_one_that_we_use():
    assert optax_ext.flax.OVERWRITE_WITH_GRADIENT == fp8_ops.OVERWRITE_WITH_GRADIENT


def test_an_interface_that_only_adds_is_accepted():
    versions = [None, (), (0, 2), (0, 3), (0, 6), (0, 99), (1, 3)]
    assert [x for x in versions if ffi.is_known(x)] == [(0, 3), (0, 6), (0, 99)]


@pytest.mark.parametrize(
    ("runtime", "capability"),
    [
        ("rocm 6", "gfx942"),
        ("oneapi 2025", "9.0"),
        ("PJRT C API\ncuda 13000", "7.5"),
        ("cuda", "11.0"),
    ],
)
def test_auto_takes_xla_on_other_gpus(runtime, capability):
    client = types.SimpleNamespace(platform_version=runtime)
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability, client=client)
    task = Task({"x": jnp.ones(128)}, {}, None)
    assert Request().choose(task, {}, Target.of_device(device, partitioned=False)).backend == "xla"


@pytest.mark.parametrize("runtime", ["PJRT C API\ncuda 13000", "PJRT C API\nNVIDIA H100 80GB HBM3"])
def test_a_cuda_device_is_known_by_its_runtime_or_its_chip(runtime):
    device = types.SimpleNamespace(
        platform="gpu", client=types.SimpleNamespace(platform_version=runtime)
    )
    assert Target.of_device(device, partitioned=False).platform == "cuda"


def test_tracing_is_linear_in_the_number_of_leaves(monkeypatch):
    def values_looked_at(leaves):
        made, init = [], tracers._Inner.__init__
        with monkeypatch.context() as patch:
            patch.setattr(tracers._Inner, "__init__", lambda *x, **y: made.append(init(*x, **y)))
            tx, params = FRONT_ENDS["accumulate"](), [jnp.ones(2)] * leaves
            grads = jax.jit(lambda p: jax.lax.scan(lambda p, _: (p[::-1], None), p, length=2)[0])
            jax.eval_shape(lambda p: optax_ext.step(tx, grads(p), tx.init(p), p), params)
        return len(made)

    assert 0 < values_looked_at(40) <= 4 * values_looked_at(10)


def _add_index(operands, scalars, tile):
    return {"x": (operands["x"].astype(jnp.int32) + (tile.index() >> 25)).astype(jnp.int8)}


def test_the_cpu_kernel_reaches_past_32_bits_in_place():
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 * 2**30:
        pytest.skip("this needs 6 GB of free memory")
    shape = (2**16 + 1, 2**16 + 3)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(x):
        task = Task({"x": x}, {}, _add_index, (shape[1], 1))
        return dispatch.run([task], {}, Request("cpu"), Target("cpu", jax.devices("cpu")[0]))[0][
            "x"
        ]

    ones = jnp.ones(shape, jnp.int8)
    address = ones.unsafe_buffer_pointer()
    result = update(ones)
    assert result.unsafe_buffer_pointer() == address
    positions = np.array(
        [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 - 2**25 - 1, result.size - 1]
    )
    found = np.from_dlpack(result).ravel()[positions]
    np.testing.assert_array_equal(found, 1 + (positions.astype(np.int32) >> 25))
