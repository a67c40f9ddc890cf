"""Turns a rule and a factory's arguments into an Optax transformation."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext import _checks, _listener, _operands, _options, _state
from optax_ext._advance import Counters, advance
from optax_ext._leaf import Leaf
from optax_ext._listener import Move
from optax_ext._storage import MASTER
from optax_ext._trees import GRADIENT_REMEDY, Tree, resolved, type_of


class Optimizer:
    """The `init` and `update` of one transformation."""

    def __init__(
        self, rule_type: Any, arguments: Mapping[str, Any], decoupled: bool, mask_name: str
    ) -> None:
        self.options = _options.read_options(rule_type, arguments, decoupled=decoupled)
        self.hyper = _options.read_rule_hyperparameters(self.options.rule, arguments)
        self._inputs = _options.read_step_hyperparameters(arguments)
        self._mask_name, self._mask = mask_name, arguments.get(mask_name)
        self._lr_scale = arguments.get("lr_scale")
        self._masters_seen: set[bool] = set()

    def init(self, params: Any) -> Any:
        tree = Tree.of(params)
        fresh = _state.fresh(self.options, tree)
        with_master = any(MASTER in stored for stored in fresh.stored)
        if tree.leaves:
            self._masters_seen.add(with_master)
        elif tree.structure.num_nodes == 1 and self.options.storage.master_weights:
            # optax.tree.map_params finds the parameter-shaped fields by passing an empty node.
            # Whether `master` is one depends on the dtypes of the real parameters.
            with_master = self._masters_seen != {False}
        tags = {
            tag: jnp.ones_like(fresh.count, jnp.int8) for tag in sorted(self.options.tags)
        } or None
        state = _state.pack(self.options, tree, fresh, tags, with_master=with_master)
        _listener.current.get().initialised(self, params, state)
        return state

    def update(
        self,
        updates: Any,
        state: Any,
        params: Any = None,
        *,
        grad_scale: Any = None,
        skip_update: Any = None,
        found_inf: Any = None,
        **ignored: Any,
    ) -> tuple[Any, Any]:
        listener, options = _listener.current.get(), self.options
        has_rate = "learning_rate" in self._inputs
        fused = listener.wants_params() and has_rate and params is not None
        if params is None and "weight_decay" in self._inputs:
            raise _operands.needs_params("weight_decay")

        _state.check_kind(options, state)
        tree = Tree.of(getattr(state, options.rule.slots[0].name) if params is None else params)
        paths = tree.paths
        grads = tree.leaves_of(updates, "The gradient tree", GRADIENT_REMEDY)
        weights = [None] * len(grads) if params is None else tree.leaves
        old = _state.unpack(options, tree, state)
        paired = [
            _operands.pair(
                options,
                i,
                path,
                grads[i],
                weights[i],
                old.stored[i],
                listener.sharding(path),
                has_rate=has_rate,
            )
            for i, path in enumerate(paths)
        ]
        leaves = [leaf for leaf in paired if leaf]

        inputs = self._step_inputs(state.count, tree, updates if params is None else params, leaves)
        if grad_scale is not None:
            inputs["grad_scale"] = _checks.positive("grad_scale", _checks.single(grad_scale))
        flags = {"skip_update": skip_update, "found_inf": found_inf}
        skips = [
            _checks.scalar(name, _checks.single(x)) for name, x in flags.items() if x is not None
        ]
        own = [old.counters[leaf.position] for leaf in leaves]
        counters = Counters(old.count, old.skipped, old.tallies, own)
        results, counters, scalars = advance(
            options, leaves, counters, self.hyper, inputs, skips, fused=fused
        )

        new = _state.Unpacked(
            counters.count, counters.skipped, counters.tallies, old.stored, old.counters
        )
        moves = [
            Move(path, weight, None if leaf else _no_update(weight, grad), weight, None)
            for path, weight, grad, leaf in zip(paths, weights, grads, paired, strict=True)
        ]
        for leaf, result, counter in zip(leaves, results, counters.own, strict=True):
            i = leaf.position
            moves[i] = Move(
                paths[i], weights[i], result.pop("update"), result.pop("param", None), leaf, scalars
            )
            new.stored[i], new.counters[i] = result, counter
        listener.updated(self, moves)
        new_state = _state.pack(
            options, tree, new, state.tags, with_master=state.master is not None
        )
        return tree.build(move.update for move in moves), new_state

    def _step_inputs(
        self, count: Any, tree: Tree, params: Any, leaves: Sequence[Leaf]
    ) -> dict[str, Any]:
        """This step's rate and decay, with each leaf's factors on them."""
        inputs = {
            name: _checks.scalar(f"The value of the {name} schedule", x(count))
            if callable(x)
            else x
            for name, x in self._inputs.items()
        }
        paths = tree.paths
        for key, name, option in (
            ("mask", self._mask_name, self._mask),
            ("lr_scale", "lr_scale", self._lr_scale),
        ):
            if option is None:
                continue
            remedy = "Pass a prefix of the parameters' tree, or a function that returns one."
            values = tree.spread(resolved(option, params), name, remedy)
            factors = [
                _checks.non_negative(f"{name} at {paths[leaf.position]}", values[leaf.position])
                for leaf in leaves
            ]
            on_host = not any(isinstance(x, jax.Array) for x in factors)
            inputs[key] = np.array(factors, float) if on_host else factors
        return inputs


def _no_update(param: Any, grad: Any) -> Any:
    """What `optax.apply_updates` adds to a parameter without changing a bit of it."""
    like = grad if param is None else param
    kind = type_of(like)
    if kind is None or jnp.issubdtype(kind.dtype, jax.dtypes.extended):
        return None
    zeros = jnp.zeros_like(like)
    return -zeros if jnp.issubdtype(kind.dtype, jnp.inexact) else zeros


def transformation(
    rule_type: Any,
    arguments: Mapping[str, Any],
    *,
    decoupled: bool = False,
    mask_name: str = "mask",
) -> optax.GradientTransformationExtraArgs:
    """`arguments` are the factory's. With no "learning_rate", updates are the bare direction."""
    optimizer = Optimizer(rule_type, arguments, decoupled, mask_name)
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
