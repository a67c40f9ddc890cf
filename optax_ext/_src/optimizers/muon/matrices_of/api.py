"""`matrices_of` and `explain_matrices`."""

import glob
from collections.abc import Callable

import jax
import numpy as np

from optax_ext._src.inputs.trees import PyTree, Tree, is_array, is_inexact
from optax_ext._src.optimizers.muon.matrices import Matrix, matrix_axes
from optax_ext._src.optimizers.muon.matrices_of import reader
from optax_ext._src.optimizers.muon.matrices_of.judgement import Judgement, judge
from optax_ext._src.optimizers.muon.matrices_of.report import MatrixReport, WeightReport
from optax_ext._src.optimizers.muon.matrices_of.uses import Findings
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tracing.jaxprs import MOVED

_LAYOUTS = (
    f"A matrix that is stored as in Flax is {Matrix(-2, -1)}, and one that is stored as in Equinox "
    f"or PyTorch is {Matrix(-1, -2)}. "
)


def _read(loss_fn: Callable[..., PyTree], tree: Tree, args: tuple[object, ...]) -> Findings:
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
    inputs = [
        reader.trained(k, x.shape) if k in weights else reader.untrained(("argument", k), x)
        for k, x in arrays.items()
    ]
    findings = Findings()
    try:
        reader.Reader(findings).read(function, inputs)
    except MOVED:
        reason = f"the traces of JAX {jax.__version__} cannot be read"
        findings = Findings()
        findings.unread = {weight: reason for weight, shape in weights.items() if len(shape) > 1}
    return findings


def _judgements(
    loss_fn: Callable[..., PyTree], params: PyTree, args: tuple[object, ...], given: PyTree
) -> dict[int, Judgement]:
    """By position, for each leaf that is not None."""
    if not callable(loss_fn):
        raise TypeError("Pass the loss function first, and then the parameters.")
    tree = Tree.of(params)
    marks = tree.option("given", given, params)
    matrix_axes(tree.build(marks), params, name="given")
    findings = _read(loss_fn, tree, args)
    return {
        position: judge(findings, position, leaf) if mark is None else Judgement(mark, "given")
        for position, (leaf, mark) in enumerate(zip(tree.leaves, marks, strict=True))
        if leaf is not None
    }


def _cannot_tell(tree: Tree, unknown: dict[int, Judgement]) -> ValueError:
    lines = "".join(f"\n  {tree.paths[position]}: {x.reason}." for position, x in unknown.items())
    layouts = "" if all(x.choices for x in unknown.values()) else _LAYOUTS
    examples = (
        f"{glob.escape(str(tree.names[position]))!r}: optax_ext.{(*x.choices, Matrix())[0]}"
        for position, x in list(unknown.items())[:3]
    )
    return ValueError(
        f"matrices_of cannot tell how the loss uses these weights:{lines}\nMark each by hand, with "
        f"an optax_ext.Matrix or False, and the rest are still found. {layouts}For example: "
        f"given=optax_ext.by_path({{{', '.join(examples)}}})"
    )


def matrices_of(
    loss_fn: Callable[..., PyTree], params: PyTree, *args: object, given: PyTree = None
) -> PyTree:
    """Finds the hidden matrices of a model, and their axes, for the `matrices` of `muon`.

    It follows each weight through the trace of the loss to the product or the convolution that
    uses it. The contracted axes are its inputs, with a convolution's window. Scanned and batched
    axes, and those of experts, stack separate matrices. The rest are its outputs.

    These weights are marked False: one that no product uses, one that is also indexed as an
    embedding is, the first layer and the last layer. Frozen layers count too. A weight that cannot
    be followed, or that the trace leaves two marks for, gets an error that names it.

    Args:
        loss_fn: A function of the parameters and then `args`. It is only traced.
        params: The parameters, or their shapes as `jax.eval_shape` gives them.
        *args: The other arguments of the loss, or their shapes.
        given: Marks that stand wherever they are not None: a tree prefix of the parameters, or a
            function of them that returns one, such as `by_path` makes.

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
    tree, found = Tree.of(params), _judgements(loss_fn, params, args, given)
    if unknown := {position: x for position, x in found.items() if x.mark is None}:
        raise _cannot_tell(tree, unknown)
    return tree.filled({position: x.mark for position, x in found.items()})


def explain_matrices(
    loss_fn: Callable[..., PyTree], params: PyTree, *args: object, given: PyTree = None
) -> MatrixReport:
    """Says which mark `matrices_of` gives each weight, and why. It takes the same arguments.

    Where `matrices_of` raises an error because the trace cannot tell, this reports the cause.

    Returns:
        A report to print. Its `leaves` have a `name`, a `shape`, a `mark` and a `reason`.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> def loss(params, tokens):
        ...     return (params["embedding"][tokens] @ params["hidden"] @ params["head"]).sum()
        >>> params = {"embedding": jnp.ones((9, 4)), "hidden": jnp.eye(4), "head": jnp.ones((4, 9))}
        >>> print(optax_ext.explain_matrices(loss, params, jnp.arange(3)))
        Muon takes 1 of 3 weights, with 16 of 88 parameters
        weight     shape   mark                         why
        embedding  (9, 4)  False                        indexed, as an embedding is
        head       (4, 9)  False                        the last layer
        hidden     (4, 4)  Matrix(inputs=0, outputs=1)  a hidden layer
    """
    tree = Tree.of(params)
    leaves = (
        WeightReport(str(tree.names[position]), np.shape(tree.leaves[position]), x.mark, x.reason)
        for position, x in _judgements(loss_fn, params, args, given).items()
        if is_array(tree.leaves[position])
    )
    return MatrixReport(tuple(leaves))
