"""Where JAX's operations put the axes of their operands."""

from collections.abc import Container, Mapping
from typing import Any

from optax_ext._src.optimizers.muon.matrices_of.values import Roles, Shape, Sources
from pallas_kernels.tracing.graph import HANDS_ON

ONE_BY_ONE = HANDS_ON | {"device_put", "optimization_barrier", "layout_constraint"}
"""Each result is the operand at its position."""
ARITHMETIC = frozenset(
    """
    abs add add_any and asinh atan atan2 cbrt ceil clamp cos cosh div eq erf erfc exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not or
    pow psum psum_invariant reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor
    """.split()  # noqa: SIM905
)
JOINS = frozenset({"concatenate", "stack", "pad", "dynamic_update_slice"})
SELECTS = frozenset({"slice", "dynamic_slice", "split", "unstack", "gather"})
REDUCES = frozenset(f"reduce_{name}" for name in ("sum", "max", "min", "prod", "and", "or"))
_IN_PLACE = frozenset({"concatenate", "pad", "dynamic_update_slice", "rev", "tile"})


def without(axes: Container[int], rank: int) -> Sources:
    return [(axis,) for axis in range(rank) if axis not in axes]


def with_new(axis: int, rank: int) -> Sources:
    sources = without((), rank)
    return [*sources[:axis], (), *sources[axis:]]


def _reshaped(old: Shape, new: Shape) -> Sources:
    """Runs of axes on both sides that span the same elements are made of each other."""
    sources: list[tuple[int, ...]] = [()] * len(new)
    olds = [axis for axis, side in enumerate(old) if side > 1]
    run_of_old: list[int] = []
    run_of_new: list[int] = []
    spanned = wanted = 1
    for axis, side in enumerate(new):
        if side == 1 or (not olds and spanned == wanted):
            continue
        run_of_new.append(axis)
        wanted *= side
        while spanned < wanted and olds:
            spanned *= old[olds[0]]
            run_of_old.append(olds.pop(0))
        if spanned == wanted:
            for own in run_of_new:
                sources[own] = tuple(run_of_old)
            run_of_old, run_of_new = [], []
    return sources


def _gathered(params: Mapping[str, Any], old: Shape, new: Shape) -> Sources:
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    left = (axis for axis in range(len(old)) if axis not in dropped)
    places = dict(zip(numbers.offset_dims, left, strict=True))
    whole = {place: axis for place, axis in places.items() if sizes[axis] > 1 or old[axis] == 1}
    return [(whole[place],) if place in whole else () for place in range(len(new))]


def sources_of(name: str, params: Mapping[str, Any], old: Shape, new: Shape) -> Sources | None:
    """For an operation that rearranges or reduces its first operand."""
    match name:
        case "transpose":
            return [(axis,) for axis in params["permutation"]]
        case "reshape":
            order = params["dimensions"] or range(len(old))
            sources = _reshaped(tuple(old[axis] for axis in order), new)
            return [tuple(order[axis] for axis in axes) for axes in sources]
        case "broadcast_in_dim":
            places = list(params["broadcast_dimensions"])
            return [(places.index(x),) if x in places else () for x in range(len(new))]
        case "squeeze":
            return without(params["dimensions"], len(old))
        case "unstack":
            return without([params["axis"]], len(old))
        case "stack":
            return with_new(params["axis"], len(old))
        case "all_gather" | "all_gather_invariant" if params["tiled"]:
            return without((), len(old))
        case "slice" | "dynamic_slice" | "split":
            return [() if new[axis] == 1 < side else (axis,) for axis, side in enumerate(old)]
        case "gather":
            return _gathered(params, old, new)
    if name in REDUCES:
        return without(params["axes"], len(old))
    return without((), len(old)) if name in _IN_PLACE else None


def _of_dot(numbers: Any, ranks: list[int], groups: tuple[int, ...] = ()) -> list[Roles]:
    """`groups` are the axes of the second operand that choose among its matrices."""
    contracted, (left_batch, right_batch) = (tuple(map(tuple, pair)) for pair in numbers)
    left = without({*contracted[0], *left_batch}, ranks[0])
    right = without({*contracted[1], *right_batch, *groups}, ranks[1])
    left_sources = [*((x,) for x in left_batch), *left, *[()] * len(right)]
    right_sources = [*((x,) for x in right_batch), *[()] * len(left), *right]
    return [
        Roles(contracted[0], left_batch, left_sources),
        Roles(contracted[1], (*right_batch, *groups), right_sources),
    ]


def _of_convolution(numbers: Any) -> list[Roles]:
    """Each operand's first axis is the one that it keeps."""
    roles = []
    for spec, place in zip(numbers[:2], numbers.out_spec, strict=False):
        sources = [spec[:1] if axis == place else () for axis in range(len(spec))]
        roles.append(Roles(contracted=spec[1:], batch=(), sources=sources))
    return roles


def roles_in(name: str, params: Mapping[str, Any], ranks: list[int]) -> list[Roles] | None:
    """For the two operands of a product."""
    if name == "dot_general":
        return _of_dot(params["dimension_numbers"], ranks)
    if name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        groups = tuple(numbers.rhs_group_dimensions)
        return _of_dot(numbers.dot_dimension_numbers, ranks, groups) if groups else None
    return _of_convolution(params["dimension_numbers"]) if name == "conv_general_dilated" else None
