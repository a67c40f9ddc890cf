"""Turns a rule and its options into the `init` and `update` of an Optax transformation."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
import optax

from optax_ext._frontend import checks
from optax_ext._frontend.checks import Number
from optax_ext._frontend.descent import Descent
from optax_ext._frontend.options import Guards, Options, Switches, checked_hyperparameters
from optax_ext._frontend.plan import needs_params, plan_leaf, warn_of_underflow
from optax_ext._frontend.state import check_kind, pack, unpack
from optax_ext._frontend.trees import GRADIENT_REMEDY, PyTree, Tree
from optax_ext._step.base import Transformation
from optax_ext._step.listener import NOBODY, Call, Move, Work, current, listening
from optax_ext._step.parts import is_mapped_with_masters
from optax_ext._update.advance import Mode, advance
from optax_ext._update.fresh import fresh, fresh_tags
from optax_ext.formats.storage import Storage
from optax_ext.formats.weight import MASTER
from optax_ext.rules.base import Rule, State
from pallas_kernels.dispatch import Request


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Transformation):
    options: Options
    hyper: dict[str, Number]
    descent: Descent | None
    guards: Guards
    seed: np.uint32 | jax.Array

    @property
    def aims_at_weights(self) -> bool:
        return self.descent is not None

    @property
    def request(self) -> Request:
        return self.options.request

    @property
    def is_lazy(self) -> bool:
        return self.options.lazy

    def start(self, params: PyTree) -> State:
        tree = Tree.of(params)
        with listening(NOBODY):
            new = fresh(self.options, tree)
        has_master = any(MASTER in leaf.stored for leaf in new.leaves)
        if not tree.leaves and self.options.storage.master_weights:
            has_master = is_mapped_with_masters(self, params)
        tags = fresh_tags(self.options.tags)
        return pack(self.options, tree, new, tags, has_master=has_master)

    def proceed(
        self, updates: PyTree, state: State, params: PyTree, extra: dict[str, object]
    ) -> tuple[PyTree, State]:
        listener, options, descent = current.get(), self.options, self.descent
        if params is None and descent and descent.weight_decay is not None:
            raise needs_params("weight_decay")
        check_kind(options, state)
        tree = Tree.of(getattr(state, options.rule.slots[0].name) if params is None else params)
        grads = tree.leaves_of(updates, "The gradient tree", GRADIENT_REMEDY)
        weights = [None] * len(grads) if params is None else tree.leaves
        old, has_rate = unpack(options, tree, state), descent is not None
        leaves = enumerate(zip(tree.paths, grads, weights, old.leaves, strict=True))
        planned = [
            plan_leaf(options, i, *leaf, listener.sharding(leaf[0]), has_rate=has_rate)
            for i, leaf in leaves
        ]
        plans = [plan for plan in planned if plan]
        positions, guards = [plan.position for plan in plans], self.guards.for_call(extra)

        plans = [plan.from_origin(self.request, is_read_twice=guards.needs_norm) for plan in plans]

        writes_params = listener.wants_params() and has_rate and params is not None
        mode = Mode(options, has_rate, bool(descent and descent.decoupled), writes_params)
        rates = descent and descent.at(
            state.count, tree, updates if params is None else params, positions
        )
        with listening(NOBODY):
            new = advance(mode, plans, old.clock, old.skipped, self.hyper, rates, guards, self.seed)

        states, moves = list(old.leaves), {}
        for plan, own, *moved in zip(plans, new.state.leaves, new.updates, new.params, strict=True):
            path = tree.paths[plan.position]
            states[plan.position], moves[plan.position] = (
                own,
                Move(path, plan.param, grads[plan.position], *moved),
            )
            if not writes_params:
                warn_of_underflow(plan.update_dtype, plan.formats.weight.dtype, path)

        def work() -> list[Work]:
            sizes = (sum(x.nbytes for x in plan.state.stored.values()) for plan in plans)
            return [
                Work(tree.paths[plan.position], size, mode.job(plan), new.scalars, options.request)
                for plan, size in zip(plans, sizes, strict=True)
            ]

        idle = zip(tree.paths, weights, grads, strict=True)
        every_move = [moves.get(i) or Move.idle(*leaf) for i, leaf in enumerate(idle)]
        schedule = descent.learning_rate if descent and callable(descent.learning_rate) else None
        used = (rates.rate,) if rates else ()
        call = Call(every_move, guards, self.request, work, has_rate, new.norm, used, schedule)
        result = new.state._replace(leaves=states)
        state = pack(options, tree, result, state.tags, has_master=state.master is not None)
        return tree.build(move.update for move in listener.updated(call).moves), state


def transformation(
    rule: Rule,
    hyper: Mapping[str, object],
    descent: Descent | None,
    storage: Storage,
    guards: Guards,
    request: Request,
    switches: Switches,
    seed: object,
) -> optax.GradientTransformationExtraArgs:
    """Without a `descent`, the updates are the rule's bare direction."""
    options = Options(rule, storage, request, *map(checks.flag, switches._fields, switches))
    numbers = checked_hyperparameters(rule, hyper)
    return Optimizer(options, numbers, descent, guards, checks.seed(seed)).for_optax()
