"""Which cases a device gets, and at which sizes. The most telling come first."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

import optax_ext
from benchmarks import trees
from benchmarks.machine import describe
from benchmarks.models import LLAMA_1B, LLAMA_3B, LLAMAS, Model, llama_of, matrices_of_two_sizes
from benchmarks.report import optimizers, sweep, timing, whole_steps
from benchmarks.report.page import COPY, SPEED, STEPS, SWEEP, VALUES
from benchmarks.report.processes import Measure, Prepare, Result
from benchmarks.storage import COMPACT
from optax_ext.check import _values

Timed = Iterator[tuple[str, Callable[[], timing.Contenders]]]

_USABLE_SHARE = 0.9  # The processes that wait for their turn hold some memory too.
_BYTES_IN_AN_ORDINARY_STEP, _BYTES_IN_AN_EARLY_STEP = 7.3, 5.3  # For each parameter, in 5 bytes.


class Choice(NamedTuple):
    is_small: bool = False
    """Tiny sizes, which only show that the report works."""
    has_extras: bool = False


class Sizes(NamedTuple):
    trees: dict[str, trees.Shapes]
    """Most cases take only the first."""
    small_leaves: trees.Shapes
    matrices: trees.Shapes
    table: trees.Shapes
    copied: trees.Shapes
    models: dict[str, Model]
    """From the smallest up."""
    rounds: int
    steps_in_a_call: int = 1
    """An accelerator takes less time for a step than Python does to hand it 700 arrays."""


def _sizes(choice: Choice) -> Sizes:
    if choice.is_small:
        return Sizes(
            trees={"tiny": [(64, 128), (3,)]},
            small_leaves=[(8,)] * 4,
            matrices=[(16, 32)],
            table=[(4096, 8)],
            copied=[(256, 256)],
            models={"tiny": llama_of(layers=4, width=128, mlp_width=128, words=64, tokens=8)},
            rounds=1,
        )
    on_cpu = Sizes(
        trees={"GPT-2": trees.GPT2},
        small_leaves=trees.SMALL_LEAVES,
        matrices=trees.GPT2_LAYER_MATRICES,
        table=trees.TABLE,
        copied=[(2**14, 2**14)],
        models={"130M": llama_of(layers=12, width=768, mlp_width=2048, tokens=128)},
        rounds=11,
    )
    if jax.default_backend() == "cpu":
        return on_cpu
    return on_cpu._replace(
        trees=on_cpu.trees | {"6 Llama layers": trees.LLAMA_SIX_BLOCKS},
        matrices=trees.GPT2_LAYER_MATRICES * 12,
        models={"1B": LLAMA_1B, "3B": LLAMA_3B, **LLAMAS},
        steps_in_a_call=20,
    )


def _modes(sizes: Sizes) -> Timed:
    bind = functools.partial
    first, shapes = next(iter(sizes.trees.items()))
    for tree, own in sizes.trees.items():
        for dtype in ("float32", "bfloat16"):
            build = bind(optimizers.same_storage, own, dtype, "AdamW", every_route=tree == first)
            yield f"{tree}, {dtype}", build
        for mode in COMPACT:
            yield f"{tree}, {mode}", bind(optimizers.compact, own, mode)
    yield f"{first}, bfloat16 with a master", bind(optimizers.master, shapes)
    yield f"{first}, clipped and guarded", bind(optimizers.guarded, shapes)
    yield f"Muon on {len(sizes.matrices)} matrices", bind(optimizers.muon, sizes.matrices)


def _extras(sizes: Sizes) -> Timed:
    bind = functools.partial
    (first, shapes), small = next(iter(sizes.trees.items())), sizes.small_leaves
    alike = bind(optimizers.same_storage, every_route=False)
    yield f"{first}, behind Optax's clip", bind(optimizers.behind_optaxs_clip, shapes)
    yield f"{len(small)} leaves", bind(alike, small, "float32", "AdamW")
    yield f"{len(small)} leaves, many steps in a call", bind(optimizers.without_dispatch, small)
    yield f"{first}, a window of 4", bind(optimizers.window, shapes, every=4)
    yield "1024 lazy rows", bind(optimizers.lazy_rows, sizes.table, rows=1024)
    yield "a step of the example model", optimizers.example_model
    for name in optimizers.FUSED:
        yield f"{first}, fused {name}", bind(optimizers.fused, shapes, name)
    yield f"{first}, fused lion, 8-bit state", bind(optimizers.lion_in_8_bits, shapes)
    for rule in ("AMSGrad", "Adadelta"):
        yield f"{first}, {rule}", bind(alike, shapes, "float32", rule)


def _sweeps(sizes: Sizes, choice: Choice) -> Timed:
    """Without a GPU there is nothing to time, but the interpreter can show that they run."""
    shapes, has_gpu = next(iter(sizes.trees.values())), jax.default_backend() == "gpu"
    if choice.is_small:
        model = matrices_of_two_sizes(width=16, large=32, count=1)
        options = {"ragged": [(65, 65)], "model": model, "interpret": not has_gpu}
        widths = (8, 16)
    else:
        model = matrices_of_two_sizes(width=2048, large=8192, count=8)
        options = {"ragged": trees.RAGGED_LEAF, "model": model}
        widths = (1024, 4096)
    if has_gpu or choice.is_small:
        yield from sweep.cases(shapes, backend="gpu", widths=widths, **options).items()


def _compare_values(mode_names: tuple[str, ...]) -> Measure:
    """It takes no time on the device, so it is all done while the other cases compile."""
    (leaf,) = optax_ext.explain(optax_ext.adam(1e-3), jnp.ones((256, 256))).leaves
    if leaf.backend == "xla":
        raise RuntimeError(f"No kernel runs here, so all times are XLA's: {leaf.reason}.")
    modes = {x: _values.compare(_values.MODES[x], leaf.backend)._asdict() for x in mode_names}
    return lambda: {"modes": modes}


def largest_models(models: dict[str, Model], memory: float) -> tuple[str, str]:
    """The largest that fits in an ordinary step, and the largest under `value_and_step`."""

    def largest(bytes_each: float) -> str:
        counts = {name: whole_steps.parameter_count(model) for name, model in models.items()}
        fitting = [name for name in models if counts[name] * bytes_each < _USABLE_SHARE * memory]
        return fitting[-1] if fitting else next(iter(models))

    return largest(_BYTES_IN_AN_ORDINARY_STEP), largest(_BYTES_IN_AN_EARLY_STEP)


def cases(choice: Choice) -> dict[tuple[str, str], Prepare]:
    """By the section of the report, and their name in it."""
    sizes, bind = _sizes(choice), functools.partial

    def timed(section: str, builders: Timed) -> dict[tuple[str, str], Prepare]:
        prepare = bind(timing.prepare, rounds=sizes.rounds, steps_in_a_call=sizes.steps_in_a_call)
        return {(section, name): bind(prepare, build) for name, build in builders}

    def steps(model: str, ways: list[str]) -> dict[tuple[str, str], Prepare]:
        prepare = bind(whole_steps.prepare, sizes.models[model])
        return {(STEPS, f"{model}: {way}"): bind(prepare, way) for way in ways}

    ordinary, early = largest_models(sizes.models, whole_steps.device_bytes())
    modes = list(_values.MODES)
    return {
        (COPY, "copy"): bind(timing.prepare, bind(optimizers.copy, sizes.copied), sizes.rounds),
        (VALUES, "floats"): bind(_compare_values, tuple(modes[:-2])),
        (VALUES, "codes"): bind(_compare_values, tuple(modes[-2:])),
        **steps(ordinary, list(whole_steps.WAYS)),
        **steps(early, ["value_and_step"]),
        **timed(SPEED, _modes(sizes)),
        **steps(next(iter(sizes.models)), list(whole_steps.WAYS)),
        **timed(SWEEP, _sweeps(sizes, choice)),
        **timed(SPEED, _extras(sizes) if choice.has_extras else iter(())),
    }


def prepare(choice: Choice, section: str, name: str) -> Measure:
    """For a process that has yet to start JAX."""
    return cases(choice)[section, name]()


def survey(choice: Choice) -> Measure:
    """Asks the device what it is, so that the main process never has to hold it."""
    result: Result = {
        "machine": describe(),
        "platform": jax.default_backend(),
        "cases": list(cases(choice)),
    }
    return lambda: result
