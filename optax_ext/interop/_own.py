"""Reads a run out of this library's states and writes one in, wherever they lie in a chain."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from optax_ext._src.chains.listener import Part
from optax_ext._src.chains.parts import initialise
from optax_ext._src.engine import recode
from optax_ext._src.formats.storage import Storage
from optax_ext._src.formats.weight import MASTER
from optax_ext._src.inputs.boxes import unwrapped
from optax_ext._src.inputs.checks import Number
from optax_ext._src.inputs.trees import Name, PyTree, Tree, float_leaves
from optax_ext._src.optimizers.muon.momentum import MatrixOptimizer
from optax_ext._src.optimizers.rules.optimizer import RuleOptimizer
from optax_ext._src.optimizers.rules.state import (
    Clock,
    LeafState,
    Unpacked,
    check_kind,
    pack,
    unpack,
)
from optax_ext._src.state.fit import check_leaf
from optax_ext._src.state.search import MasterKeeper, State, find, replace
from optax_ext.interop._history import History, Run, check_continues, check_one_count
from optax_ext.interop._reshaping import has_grown
from optax_ext.states import RuleState
from pallas_kernels.tasks.memory import in_device_memory
from pallas_kernels.tasks.placing import placed_like


class Fresh:
    """A transformation's fresh state, and our parts of it."""

    def __init__(
        self, tx: optax.GradientTransformation, params: PyTree, *, needs_own: bool = True
    ) -> None:
        self.state, parts = initialise(RuleState, tx.init, params)
        if not all(parts) or (needs_own and not parts):
            raise ValueError(
                "tx must be, or wrap, an optax_ext optimizer whose init is not jitted, and whose "
                "state fuse does not narrow."
            )
        self.parts = [part for part in parts if part]
        self.optimizers: dict[Name, RuleOptimizer] = {}
        for part in self.parts:
            for name in float_leaves(part.params):
                if self.optimizers.setdefault(name, part.owner) is not part.owner:
                    raise ValueError(
                        f"Two optimizers in tx keep state for {name}. Convert each alone."
                    )

    def slots(self, name: Name) -> list[str]:
        return [slot.name for slot in self.optimizers[name].options.rule.slots]

    def filled(self, run: Run) -> PyTree:
        """The state whose own parts continue `run`."""
        states = (_write(part.owner, part, run) for part in self.parts)
        return replace(RuleState, lambda _: next(states), self.state)


def _storages(part: Part[RuleOptimizer]) -> dict[Name, Storage]:
    tree = Tree.of(part.params)
    return dict(zip(tree.names, part.owner.settings.storages(tree, part.params), strict=True))


def _write(optimizer: RuleOptimizer, part: Part[RuleOptimizer], run: Run) -> State:
    options, rule, tree = optimizer.options, optimizer.options.rule, Tree.of(part.params)
    new, mine = unpack(options, tree, part.state), {k: run[k] for k in tree.names if k in run}
    storages = _storages(part)
    if not mine:
        return part.state
    if rule.corrects_bias and not options.per_leaf_count:
        remedy = "Pass per_leaf_count=True to continue this run."
        check_one_count(mine, float_leaves(part.params), remedy)

    def clock(history: History, count: int, fresh: Clock) -> Clock:
        hyper = jax.tree.map(jnp.asarray, optimizer.hyper)
        known = {**rule.tallies(hyper, history.updates), **history.tallies}
        tallies = {name: jnp.asarray(known[name], x.dtype) for name, x in fresh.tallies.items()}
        return Clock(jnp.int32(count), tallies)

    def leaf(name: Name, param: jax.Array, fresh: LeafState) -> LeafState:
        if not fresh.stored or name not in mine:
            return fresh
        history, param, slots = mine[name], jnp.asarray(param), [slot.name for slot in rule.slots]
        check_continues(name, history, param, slots, like_optax=rule.couples_complex_parts)
        formats = storages[name].formats(rule, param.shape, param.dtype, str(name))
        homes = in_device_memory(fresh.stored)
        moments = {
            slot: placed_like(x, homes.get(slot, homes[slots[0]]))
            for slot, x in history.moments.items()
        }
        own = fresh.clock and clock(history, history.updates, fresh.clock)
        return LeafState(fresh.stored | recode.encoded(formats, moments), own)

    latest = max(mine.values(), key=lambda history: (history.steps, history.updates))
    leaves = list(map(leaf, tree.names, tree.leaves, new.leaves))
    new = Unpacked(clock(latest, latest.steps, new.clock), jnp.int32(latest.skipped), leaves)
    state = pack(options, tree, new, like=part.state)
    return jax.tree.map(placed_like, state, part.state)


def read(
    state: PyTree, tx: optax.GradientTransformation, params: PyTree, *, needs_own: bool = True
) -> Run:
    """The run that our parts of `state`, a state of `tx`, hold."""
    parts: list[Part[RuleOptimizer]] = []
    jax.eval_shape(lambda: parts.extend(Fresh(tx, params, needs_own=needs_own).parts))
    states, run = find(RuleState, in_device_memory(unwrapped(state))), {}
    if len(states) != len(parts):
        raise ValueError(
            f"The state holds {len(states)} optax_ext states, but tx has {len(parts)}. "
            "Pass the transformation that it belongs to."
        )
    for part, own in zip(parts, states, strict=True):
        options = part.owner.options
        check_kind(options, own)
        tree = Tree.of(getattr(own, options.rule.slots[0].name))
        old = unpack(options, tree, own)
        storages = _storages(part)
        weights = float_leaves(part.params)
        for name, (stored, clock) in zip(tree.names, old.leaves, strict=True):
            if not stored:
                continue
            if name not in weights:  # The caller reports it as lost.
                run[name] = History({}, 0, int(old.clock.count))
                continue
            param, clock = jax.typeof(weights[name]), clock or old.clock
            shape = jnp.shape(stored[options.rule.slots[0].name])
            shape = shape if has_grown(shape, param.shape) else param.shape
            formats = storages[name].formats(options.rule, shape, param.dtype, str(name))
            check_leaf(formats, shape, stored, str(name))
            slots = {slot: x for slot, x in stored.items() if slot != MASTER}
            run[name] = History(
                moments=recode.decoded(formats, slots),
                updates=int(clock.count),
                steps=int(old.clock.count),
                skipped=int(old.skipped),
                tallies=dict(clock.tallies),
                like_optax=options.rule.couples_complex_parts,
            )
    return run


def decay_rates(tx: optax.GradientTransformation, params: PyTree) -> dict[Name, dict[str, float]]:
    """Those of each leaf that our Adam or our Muon trains. Muon's momentum counts as `b1`."""
    rates = {}
    for part in filter(None, initialise(MasterKeeper, tx.init, params)[1]):
        own: Mapping[str, Number] = {}
        if isinstance(part.owner, RuleOptimizer):
            own = part.owner.hyper
        elif isinstance(part.owner, MatrixOptimizer):
            own = {"b1": part.owner.momentum}
        known = {name: float(own[name]) for name in ("b1", "b2") if name in own}
        rates.update(dict.fromkeys(float_leaves(part.params), known))
    return rates
