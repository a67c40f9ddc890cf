"""`matrices_of`, and the rules by which it tells a hidden matrix from any other weight."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._src.inputs.trees import Leaf, PyTree, Tree, is_inexact
from optax_ext._src.optimizers.muon.matrices import Matrix, matrix_axes
from optax_ext._src.optimizers.muon.matrices_of.reader import Reader
from optax_ext._src.optimizers.muon.matrices_of.values import Origins, Value
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tracing.jaxprs import MOVED

_BY_HAND = (
    "Mark such a weight by hand, with an optax_ext.Matrix or False, and the rest are still found. "
    "For example: given=lambda params: jax.tree.map_with_path(lambda path, _: optax_ext.Matrix() "
    "if jax.tree_util.keystr(path) == {path!r} else None, params)"
)


def _read(loss_fn: Callable[..., PyTree], tree: Tree, args: tuple[object, ...]) -> Reader:
    """Arrays are traced, and any other leaf reaches the loss as it is."""
    others, structure = jax.tree.flatten(args)
    leaves = [*tree.leaves, *others]
    kinds = jax.Array, jax.ShapeDtypeStruct, np.ndarray
    arrays = {position: x for position, x in enumerate(leaves) if isinstance(x, kinds)}

    def loss(*values: jax.Array) -> list[jax.Array]:
        traced = dict(zip(arrays, in_device_memory(values), strict=True))
        own = [traced.get(position, x) for position, x in enumerate(leaves)]
        count = len(tree.leaves)
        loss_fn(tree.build(own[:count]), *jax.tree.unflatten(structure, own[count:]))
        return []

    function = jax.make_jaxpr(loss)(*arrays.values())
    weights = {k: x.shape for k, x in arrays.items() if k < len(tree.leaves) and is_inexact(x)}
    reader = Reader(weights)
    inputs = [reader.weight(k) if k in weights else Value(x.shape) for k, x in arrays.items()]
    try:
        reader.read(function, inputs)
    except MOVED:
        reason = f"the traces of JAX {jax.__version__} cannot be read"
        reader.unread = {weight: reason for weight, shape in weights.items() if len(shape) > 1}
    return reader


def _as_written(axes: Origins) -> int | tuple[int, ...]:
    return min(axes) if len(axes) == 1 else tuple(sorted(axes))


def _mark(reader: Reader, weight: int, leaf: Leaf) -> Matrix | bool | str:
    """A string says why there is none."""
    if weight not in reader.uses or weight in reader.indexed or jnp.iscomplexobj(leaf):
        return False
    if weight in reader.unread:
        return reader.unread[weight]
    uses = reader.uses[weight]
    if not any(use.is_hidden for use in uses):
        return False
    ways = {
        (reader.long(weight, use.inputs), reader.long(weight, use.outputs)): Matrix(
            inputs=_as_written(use.inputs), outputs=_as_written(use.outputs)
        )
        for use in uses
    }
    first, *others = ways.values()
    return f"it is used both as {first} and as {others[0]}" if others else first


def matrices_of(
    loss_fn: Callable[..., PyTree], params: PyTree, *args: object, given: PyTree = None
) -> PyTree:
    """Finds the hidden matrices of a model, and their axes, for the `matrices` of `muon`.

    It follows each weight through the trace of the loss to the product or the convolution that
    uses it. The contracted axes are its inputs, with a convolution's window. Scanned and batched
    axes, such as those of layers and experts, stack separate matrices. The rest are its outputs.

    These weights are marked False: one that no product uses, one that is also indexed as an
    embedding is, the first layer and the last layer. A weight that cannot be followed, or that is
    used in two ways, gets an error that names it.

    Args:
        loss_fn: A function of the parameters and then `args`. It is only traced.
        params: The parameters, or their shapes as `jax.eval_shape` gives them.
        *args: The other arguments of the loss, or their shapes.
        given: Marks that stand wherever they are not None: a tree prefix of the parameters, or a
            function of them that returns one.

    Returns:
        A tree like `params`, of `Matrix` and False.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> def loss(params, tokens):
        ...     x = params["embedding"][tokens] @ params["hidden"].T + params["bias"][None]
        ...     return (x @ params["embedding"].T).sum()
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.eye(4), "bias": jnp.ones(4)}
        >>> optax_ext.matrices_of(loss, params, jnp.arange(3))
        {'bias': False, 'embedding': False, 'hidden': Matrix(inputs=1, outputs=0)}
    """
    if not callable(loss_fn):
        raise TypeError("matrices_of takes the loss function first, and then the parameters.")
    tree = Tree.of(params)
    marks = tree.option("given", given, params)
    matrix_axes(tree.build(marks), params, name="given")
    reader = _read(loss_fn, tree, args)
    for position, leaf in enumerate(tree.leaves):
        if marks[position] is None and leaf is not None:
            marks[position] = _mark(reader, position, leaf)
    unread = {k: x for k, x in zip(tree.paths, marks, strict=True) if isinstance(x, str)}
    if unread:
        lines = "".join(f"\n  {path}: {reason}." for path, reason in unread.items())
        remedy = _BY_HAND.format(path=next(iter(unread)))
        raise ValueError(
            f"matrices_of cannot tell how the loss uses these weights:{lines}\n{remedy}"
        )
    return tree.build(marks)
