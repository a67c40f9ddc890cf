"""`muon`, and the two parts among which it shares the leaves."""

import dataclasses
import functools
from collections.abc import Container, Iterable
from typing import NamedTuple

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_ext._src.chains.driver import for_optax
from optax_ext._src.chains.foreign import ours
from optax_ext._src.contract.pending import Finished, Pending
from optax_ext._src.contract.transformation import Transformation, owner_of
from optax_ext._src.engine.guards import Verdict
from optax_ext._src.engine.plan import plan_leaves
from optax_ext._src.formats.storage import BY_LEAF
from optax_ext._src.inputs import checks
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.extra import Extra
from optax_ext._src.inputs.optax_internals import as_given, keeps_tree_functions
from optax_ext._src.inputs.trees import Leaf, PyTree, Tree
from optax_ext._src.optimizers.descent import Descent
from optax_ext._src.optimizers.fuse.api import fuse
from optax_ext._src.optimizers.muon.matrices import EXAMPLE, Axes, matrix_axes
from optax_ext._src.optimizers.muon.momentum import MatrixOptimizer
from optax_ext._src.optimizers.muon.newton_schulz import USUAL, polynomials
from optax_ext._src.optimizers.muon.sharing import Method
from optax_ext._src.optimizers.rules.factories import adamw
from optax_ext._src.optimizers.settings import Arguments, Settings
from optax_ext._src.state.fit import check_type
from optax_ext.states import MuonState

_SHARED = ("master_weights", "state_dtype", "rounding", "seed", "backend", "interpret")
_UNGUARDED = {"clip_norm": None, "skip_above": None, "skip_nonfinite": False}


class _Share(NamedTuple):
    tx: optax.GradientTransformation
    positions: Container[int]

    def share(self, tree: Tree, leaves: Iterable[Leaf]) -> PyTree:
        if tree.keys == [()] and 0 not in self.positions:
            return ()  # To Optax, a lone None would mean that the parameters were left out.
        return tree.build(x if i in self.positions else None for i, x in enumerate(leaves))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Muon(Transformation):
    """Hands each leaf to one of its two parts. Its guards cover both."""

    arguments: Arguments
    settings: Settings
    descent: Descent
    method: Method

    def _parts(self, tree: Tree, axes: dict[int, Axes], options: Arguments) -> list[_Share]:
        """`options` replace the arguments that differ by leaf."""
        given = {**self.arguments, **options}
        descent = dataclasses.replace(self.descent, mask=given["mask"], lr_scale=given["lr_scale"])
        rest = set(range(len(tree.leaves))) - axes.keys()

        def storage(positions: Container[int]) -> Arguments:
            shared = {name: given[name] for name in _SHARED}
            if "state_dtype" in options:
                dtypes = enumerate(Tree.of(options["state_dtype"]).leaves)
                shared["state_dtype"] = tree.build(x if i in positions else None for i, x in dtypes)
            return shared

        matrices = MatrixOptimizer(
            settings=Settings.of({**_UNGUARDED, **storage(axes)}, against_int4="Muon"),
            axes=axes,
            descent=descent,
            momentum=given["momentum"],
            nesterov=given["nesterov"],
            method=self.method,
        )
        others = given["others"]
        if others is None:
            step = {k: given[k] for k in ("learning_rate", "weight_decay", "mask", "lr_scale")}
            others = adamw(**step, **storage(rest))
        elif owner_of(others) is None:
            others = fuse(others, **storage(rest))
        return [_Share(for_optax(matrices), axes), _Share(others, rest)]

    @functools.cached_property
    def _without_leaves(self) -> list[_Share]:
        """For `optax.tree.map_params`, which has to meet the same parts each time."""
        return self._parts(Tree.of(()), {}, {})

    def parts(self, params: PyTree) -> list[_Share]:
        """A function of the parameters is called here, so that it gets all of them."""
        tree = Tree.of(params)
        if not tree.leaves:
            return self._without_leaves
        names = [name for name in ("mask", "lr_scale") if self.arguments[name] is not None]
        names += ["state_dtype"] if self.settings.storage.state_dtype == BY_LEAF else []
        options = {k: tree.build(tree.option(k, self.arguments[k], params)) for k in names}
        return self._parts(tree, matrix_axes(self.arguments["matrices"], params), options)

    def fresh_state(self, params: PyTree) -> MuonState:
        tree = Tree.of(params)
        return MuonState(*(x.tx.init(x.share(tree, tree.leaves)) for x in self.parts(params)))

    @property
    def keeps_masters(self) -> bool:
        return self.settings.storage.master_weights is not None

    def rates_at(self, state: MuonState) -> tuple[Number, ...]:
        return self.descent.rates_in_any_trace(state.matrices.inner_state.count)

    def prepare(self, grads: PyTree, state: MuonState, params: PyTree, extra: Extra) -> Pending:
        check_type(state, MuonState)
        leaves = plan_leaves(grads, params, template=grads)
        tree = leaves.tree

        def prepared(part: _Share, own: PyTree) -> Pending:
            weights = part.share(tree, tree.leaves) if leaves.has_params else None
            pending = ours(part.tx).prepare(part.share(tree, leaves.grads), own, weights, extra)
            return pending.behind_its_guards()

        parts = list(map(prepared, self.parts(tree.build(tree.leaves)), state))

        def finish(verdict: Verdict) -> Finished:
            matrices, others = (part.finish(verdict) for part in parts)
            return Finished(
                results=matrices.results | others.results,
                state=MuonState(matrices.state, others.state),
                seed=matrices.seed,
                rates=matrices.rates + (others.rates if self.arguments["others"] else ()),
                lazy=others.lazy,
            )

        return Pending(
            leaves=leaves,
            plans=[plan for part in parts for plan in part.plans],
            formats=[each for part in parts for each in part.formats],
            guards=self.settings.guards,
            request=parts[0].request,
            finish=finish,
        )


@keeps_tree_functions
def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    matrices: PyTree = None,
    others: optax.GradientTransformation | None = None,
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    ns_steps: int = 5,
    ns_coeffs: PyTree = USUAL,
    adjust_lr: str = "original",
    compute_dtype: DTypeLike | None = None,
    mask: PyTree = None,
    lr_scale: PyTree = None,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    skip_above: ArrayLike | None = None,
    master_weights: DTypeLike | None = "float32",
    state_dtype: PyTree = None,
    rounding: str = "stochastic",
    seed: ArrayLike = 0,
    backend: str = "auto",
    interpret: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices, and another optimizer for the rest. For each matrix it computes::

        mu = momentum * mu + (1 - momentum) * g
        d = momentum * mu + (1 - momentum) * g  # or mu, without nesterov
        p = p - learning_rate * (gain * orthogonalise(d) + weight_decay * p)

    Args:
        learning_rate: A number, or a schedule of the count of updates made so far.
        matrices: Required. Which leaves are matrices, as `matrices_of` finds them. It is a tree
            prefix of `Matrix` and False, or a function of the parameters that returns one. True
            stands for `Matrix()`, and an `optax.contrib.MuonDimensionNumbers` works too.
        others: The optimizer of the leaves marked False, which usually needs a smaller rate. By
            default it is `adamw`, with this rate, decay, `mask`, `lr_scale` and storage. One of
            Optax's runs under `fuse`, with this storage.
        momentum: The decay of the mean of the gradients.
        nesterov: Use Nesterov momentum.
        weight_decay: The strength of the decoupled decay, as a number or a schedule.
        ns_steps: The number of Newton-Schulz steps.
        ns_coeffs: Their coefficients: three numbers, three for each step, or "polar_express".
        adjust_lr: The `gain`: "original" for `sqrt(max(1, outputs / inputs))`, or
            "match_rms_adamw" for `0.2 * sqrt(max(inputs, outputs))`.
        compute_dtype: That of the products. By default it is float16 on a GPU, bfloat16 on a TPU
            and float32 on a CPU, and the result is rounded to bfloat16.
        mask: As for `adam`, which describes the arguments that follow too. The guards cover all
            leaves together.

    Examples:
        >>> import jax.numpy as jnp, optax_ext
        >>> params = {"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}
        >>> grads = {"kernel": jnp.array([[9.0, 0], [0, 3]]), "bias": jnp.ones(2)}
        >>> marks = {"kernel": optax_ext.Matrix(), "bias": False}  # or from matrices_of
        >>> tx = optax_ext.muon(0.1, matrices=marks, others=optax_ext.adamw(0.01))
        >>> params, state = optax_ext.step(tx, grads, tx.init(params), params)
        >>> print(params["kernel"].diagonal().round(2), f"{params['bias'][0]:.2f}")
        [-0.08 -0.11] -0.01
    """
    arguments = dict(locals())
    if matrices is None:
        raise TypeError(
            "muon needs matrices=, since shapes cannot tell a matrix from an embedding or a stack "
            f"of biases. {EXAMPLE}"
        )
    if others is not None:
        checks.transformation(others)
    arguments["momentum"] = checks.decay_rate("momentum", momentum)
    arguments["nesterov"] = checks.flag("nesterov", nesterov)
    floats = "float16", "bfloat16", "float32", "float64"
    method = Method(
        steps=polynomials(ns_coeffs, as_given(ns_steps)),
        adjust_lr=checks.one_of("adjust_lr", adjust_lr, ("original", "match_rms_adamw")),
        compute_dtype=checks.dtype_name("compute_dtype", compute_dtype, *floats),
    )
    settings = Settings.of(arguments, against_int4="Muon")
    descent = Descent.of(arguments, decoupled=True)
    return for_optax(_Muon(arguments=arguments, settings=settings, descent=descent, method=method))
