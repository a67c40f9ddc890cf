"""`explain`: reads the primitive's equations in a traced step, to say what runs each leaf."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax
import optax
from jax.sharding import AbstractMesh, Sharding

from optax_ext._src.chains.call import accepted, applied
from optax_ext._src.engine import streaming
from optax_ext._src.engine.job import Job
from optax_ext._src.engine.prelude import MIXED
from optax_ext._src.engine.work import Updating
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.trees import PyTree, Tree, is_array, is_inexact, is_trainable
from optax_ext._src.steps.explaining.report import LeafReport, Report
from optax_ext._src.steps.step import step
from optax_ext._src.steps.value_and_step.execution import execute
from optax_ext._src.steps.value_and_step.objective import Objective
from optax_ext._src.steps.value_and_step.plan import EarlyPlan
from optax_ext._src.steps.value_and_step.training_graph import TrainingGraph
from pallas_kernels.running import primitive, trust
from pallas_kernels.running.dispatch import Choice, foresee
from pallas_kernels.running.primitive import Staged
from pallas_kernels.tasks.memory import any_on_host, in_device_memory, is_on_host, on_host_like
from pallas_kernels.tasks.sharding import Placement
from pallas_kernels.tasks.task import Body, Source
from pallas_kernels.tracing.graph import Graph, no_call
from pallas_kernels.tracing.target import Target


def _devices(params: Tree, shardings: PyTree) -> list[jax.Device]:
    placed = [x for x in params.leaves if not isinstance(x, jax.core.Tracer)]
    known = [*(getattr(x, "sharding", None) for x in placed), *jax.tree.leaves(shardings)]
    concrete = [x for x in known if not isinstance(getattr(x, "mesh", None), AbstractMesh)]
    devices = {device for x in concrete if isinstance(x, Sharding) for device in x.device_set}
    default = jax.config.jax_default_device
    return [*devices] or [jax.devices(default)[0] if isinstance(default, str | None) else default]


def _shard_shape(placement: Placement, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An axis of 1 only broadcasts, and a scalar has none."""
    return tuple(map(max, placement.local_shape(shape), (min(side, 1) for side in shape)))


def _choice(
    job: Job, staged: Staged, devices: list[jax.Device], tried: set[Hashable], *, may_fuse: bool
) -> Choice:
    """`tried` has the kinds of task that were lowered already."""
    placement, request = job.runs_on, staged.request
    if job.prelude:  # Its result reaches the backend as one more array.
        mixed: PyTree = jax.ShapeDtypeStruct(job.plan.shape, "bfloat16")
        job = dataclasses.replace(job, arrays=job.arrays | {MIXED: mixed})
    shard = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(_shard_shape(placement, x.shape), x.dtype), job
    )
    scalars = staged.work.step.flat()
    target = Target.of_device(devices[0], partitioned=len(devices) > 1, interpret=request.interpret)
    target = target.on_shards(placement.needs_shard_map)
    task = jax.eval_shape(lambda shard: shard.task(0, target)[0], shard)
    choice = foresee(request, task, scalars, target, lowers=task.kind not in tried)
    if choice.backend != "xla":
        tried.add(task.kind)
    if may_fuse:
        after_product = dataclasses.replace(task, source=Source.PRODUCT)
        if (fused := request.choose(after_product, scalars, target)) != choice:
            choice = Choice(choice.backend, f"{choice.reason}; but in a whole step, {fused.reason}")
    if job.note:
        choice = Choice(choice.backend, f"{choice.reason}; {job.note}")
    if placement != job.plan.placement:
        reason = "its codes need each device's share of the last axis to be a multiple of 32 wide"
        return Choice(choice.backend, reason)
    if job.is_applied_later:
        return Choice(choice.backend, f"its update is applied in a second pass; {choice.reason}")
    return choice


def _fetches(graph: Graph, tree: Tree) -> dict[str, str]:
    """For each leaf that has arrays in host memory, how they reach the device."""
    fetches = {}
    for equation in filter(lambda x: x.name == primitive.NAME, graph.equations()):
        for job in primitive.read(equation.params, equation.input_avals, equation.avals).work.jobs:
            if job.is_cut_out or any_on_host(job):
                reason = None if job.is_cut_out else streaming.against_layers(job)
                fetches[job.plan.path] = f"whole, as {reason}" if reason else "a layer at a time"
    fetched = {
        x for own in graph.operations if own.equation.name == "device_put" for x in own.inputs
    }
    params, state = graph.inputs
    weights = enumerate(Tree.of(params).leaves)
    for position, node in (*weights, *zip(tree.owners(state), jax.tree.leaves(state), strict=True)):
        if position is not None and node in fetched and is_on_host(node.aval):
            fetches[tree.paths[position]] = (
                "whole, as the loss reads it outside a scan, or its optimizer is not elementwise"
            )
    return fetches


def _staged_in(graph: Graph) -> list[Staged]:
    """Each equation of the primitive, with types in place of its arrays."""

    def types(avals: PyTree) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]

    equations = (x for x in graph.equations() if x.name == primitive.NAME)
    return [primitive.read(x.params, types(x.input_avals), types(x.avals)) for x in equations]


def _update_and_apply(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, **extra: object
) -> tuple[PyTree, PyTree]:
    updates, state = tx.update(grads, state, params, **accepted(tx, extra))
    tree = Tree.of(params)
    return tree.build(map(applied, tree.leaves, Tree.of(updates).leaves)), state


def _leaves(
    tree: Tree, works: list[Staged], devices: list[jax.Device], *, is_alone: bool
) -> tuple[LeafReport, ...]:
    """If the optimizer `is_alone` in the step, it is not known what makes the gradients."""
    updating = [x for x in works if isinstance(x.work, Updating)]
    summing = [x for x in works if not isinstance(x.work, Updating)]
    normed = {job.plan.path for staged in summing for job in staged.work.jobs}
    choices: dict[str, Choice] = {}
    sizes = collections.defaultdict[str, dict[Body, int]](dict)
    tried: set[Hashable] = set()
    for staged in updating:
        for job in filter(lambda job: job.plan.path, staged.work.jobs):
            path = job.plan.path
            may_fuse = is_alone and path not in normed
            choices[path] = _choice(job, staged, devices, tried, may_fuse=may_fuse)
            sizes[path][job.body] = job.state_bytes  # Two branches may hold the same job.
    unknown = "no optax_ext transformation takes it, so its state is not counted"
    foreign = Choice("xla", trust.failure(None) or unknown)
    idle = Choice("none", "it is not a float of 16 bits or more, so it is left alone")
    leaves = []
    for path, param in zip(tree.paths, tree.leaves, strict=True):
        if is_array(param):
            kind = jax.typeof(param)
            backend, reason = choices.get(path, foreign if is_trainable(param) else idle)
            size = sum(sizes[path].values())
            leaves.append(LeafReport(path, kind.shape, str(kind.dtype), backend, size, reason))
    return tuple(leaves)


def _fresh_types(tx: optax.GradientTransformation, params: PyTree) -> PyTree:
    """`jax.eval_shape` alone would forget which arrays of the state are in host memory."""
    fresh, state = jax.make_jaxpr(tx.init, return_shape=True)(params)
    types, structure = jax.tree.flatten(state)

    def placed(x: jax.ShapeDtypeStruct, kind: object) -> jax.ShapeDtypeStruct:
        if not is_on_host(kind):
            return x
        sharding = x.sharding or jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        return x.update(sharding=on_host_like(sharding))

    return jax.tree.unflatten(structure, map(placed, types, fresh.out_avals))


def _as_gradients(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: None if is_inexact(x) and not is_trainable(x) else x, params)


def explain(
    tx: optax.GradientTransformation,
    params: PyTree,
    *,
    state: PyTree = None,
    through: str = "step",
    shardings: PyTree = None,
    gradient_of: Callable[[PyTree], PyTree] | None = None,
    loss_of: Callable[[PyTree], jax.Array] | None = None,
    **extra: object,
) -> Report:
    """Reports for each leaf the backend that a jitted step takes, why, and its state bytes.

    The step is only traced, though a kernel runs its small self-check if it has not yet. The
    platform is that of the parameters' devices, or else the default one.

    Args:
        tx: Any Optax transformation.
        params: The parameters, as arrays or as `jax.ShapeDtypeStruct`s.
        state: The state, in the same form. Pass it if it is in host memory and they are not.
        through: "step", or "update" for `tx.update` and `optax.apply_updates`, as a trainer
            calls them.
        shardings: As for `step`.
        gradient_of: A function from the parameters to their gradients. Pass it if the jitted step
            computes them too, since XLA takes a leaf whose update it can fuse into that work.
        loss_of: A function from the parameters to the loss. Pass it to learn what
            `value_and_step` does.
        **extra: Any arguments that `tx.update` requires.

    Returns:
        A report to print. Its `leaves` has each leaf's `path`, `shape`, `dtype`, `backend`,
        `state_bytes` and `reason`. Its `device_bytes` and `host_bytes` are those of the parameters
        and the state in each kind of memory, summed over devices. Its `fetches` says by path how
        the latter reach the device. With `loss_of`, its `timings` has each leaf's `path`,
        `is_early`, `saved_bytes` and `reason`. Its `saved_bytes` is their sum, and its
        `backward_passes` is what they cost.
    """
    if checks.one_of("through", through, ("step", "update")) == "update" and shardings is not None:
        raise ValueError(
            'tx.update takes no shardings, so neither does through="update". Explain '
            "optax_ext.with_shardings(tx, shardings) instead."
        )
    apply = functools.partial(step, shardings=shardings) if through == "step" else _update_and_apply
    gradient_of = gradient_of or (loss_of and jax.grad(loss_of))
    early: dict[str, PyTree] = {}

    def train_step(params: PyTree, state: PyTree) -> PyTree:
        update = functools.partial(apply, tx, state=state, params=params, **extra)
        if loss_of is None or through == "update":
            return update((gradient_of or _as_gradients)(in_device_memory(params)))
        objective = Objective(loss=loss_of, params=params, state=state)
        training = TrainingGraph(objective, lambda grads, _: update(grads))
        plan = EarlyPlan(training)
        early.update(timings=tuple(plan.timings()), backward_passes=plan.backward_passes)
        return execute(training, plan)

    tree = Tree.of(params)
    arrays = tree.build(x if is_array(x) else None for x in tree.leaves)
    state = _fresh_types(tx, arrays) if state is None else state
    graph = Graph(train_step, arrays, state, opens=no_call, prunes=True)
    leaves = _leaves(tree, _staged_in(graph), _devices(tree, shardings), is_alone=not gradient_of)
    sizes = collections.Counter[bool]()
    for kind in (node.aval for node in jax.tree.leaves(graph.inputs)):
        sizes[is_on_host(kind)] += kind.size * kind.dtype.itemsize
    return Report(
        leaves,
        **early,
        device_bytes=sizes[False],
        host_bytes=sizes[True],
        fetches=_fetches(graph, tree) if sizes[True] else {},
    )
