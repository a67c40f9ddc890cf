"""Times other values of each size in the GPU kernels' config, against the default."""

import functools
from collections.abc import Callable
from typing import Any

import optax_ext
from benchmarks import trees
from benchmarks.contenders import JaxContender, types
from benchmarks.models import Model
from benchmarks.report.optimizers import RATE, contender, with_backward_pass
from benchmarks.report.timing import Contenders
from benchmarks.storage import COMPACT, EIGHT_BYTES, FIVE_BYTES
from pallas_kernels.backends.gpu.config import Config


def _swept(build: Callable[[], JaxContender], **values: tuple[int, ...]) -> Contenders:
    contenders: Contenders = {"optax_ext": build()}
    for field, numbers in values.items():
        for number in numbers:
            other = contenders[f"{field}={number}"] = build()
            other.gpu_config = Config(**{field: number})
    return contenders


def _alone(shapes: trees.Shapes, dtype: str, **options: Any) -> JaxContender:
    return contender(optax_ext.step, optax_ext.adamw(RATE, **options), types(shapes, dtype))


def _muon(shapes: trees.Shapes, **options: Any) -> JaxContender:
    tx = optax_ext.muon(RATE, matrices=True, **options)
    return contender(optax_ext.step, tx, types(shapes, "float32"))


def _after_backward_pass(model: Model, **options: Any) -> JaxContender:
    tx = optax_ext.adamw(RATE, **EIGHT_BYTES, **options)
    params = model.types("bfloat16")
    return with_backward_pass(optax_ext.step, tx, loss=model.loss, params=params, batch=model.batch)


def cases(
    shapes: trees.Shapes,
    *,
    ragged: trees.Shapes,
    model: Model,
    widths: tuple[int, int],
    **backend: Any,
) -> dict[str, Callable[[], Contenders]]:
    """`model` has a list of weights, both large and small.

    `widths` are those of two layers for Muon: one too narrow for strips, and one wide enough.
    """
    narrow, wide = ([(width, width), (width, 4 * width)] for width in widths)

    def alone(shapes: trees.Shapes, dtype: str, **options: Any) -> Callable[[], JaxContender]:
        return functools.partial(_alone, shapes, dtype, **options, **backend)

    swept, shares = functools.partial(functools.partial, _swept), (4, 16)
    return {
        "float32": swept(alone(shapes, "float32"), elements_per_thread=shares, most_tasks=(10, 50)),
        **{
            mode: swept(alone(shapes, "bfloat16", **storage), elements_per_thread=shares)
            for mode, storage in COMPACT.items()
        },
        "clipped": swept(
            alone(shapes, "float32", clip_norm=1.0), loads_per_thread_in_a_sum=(4, 16)
        ),
        "ragged rows": swept(alone(ragged, "bfloat16", **FIVE_BYTES), ragged_rows=(16, 64)),
        "after a backward pass": swept(
            functools.partial(_after_backward_pass, model, **backend),
            most_tasks_after_backward_pass=(5, 40),
            fewest_elements_alone=(2**20, 2**30),
        ),
        "Muon, narrow": swept(
            functools.partial(_muon, narrow, **backend), shortest_side_in_strips=(1,)
        ),
        "Muon, wide": swept(functools.partial(_muon, wide, **backend), strips=(1, 3, 4)),
    }
