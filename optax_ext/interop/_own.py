"""Reads a run out of this library's states and writes one in, wherever they lie in a chain."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext import _state
from optax_ext._listener import Listener, listening
from optax_ext._state import LEAF_COUNT
from optax_ext._storage import MASTER, Formats, is_scale
from optax_ext._transformation import Optimizer
from optax_ext._trees import Tree
from optax_ext.interop._history import (
    History,
    Run,
    check_one_count,
    check_same_entries,
    check_same_meaning,
    check_shape,
    float_leaves,
    leaf_names,
)
from pallas_kernels.backends.xla import whole
from pallas_kernels.sharding import Placement, on_shards
from pallas_kernels.task import Arrays


class Part(NamedTuple):
    """One of our transformations in a chain, with its share of the parameters and a fresh state."""

    optimizer: Optimizer
    params: Any
    state: Any


class _Parts(Listener):
    def __init__(self) -> None:
        self.by_state: dict[int, Part] = {}

    def initialised(self, optimizer: Optimizer, params: Any, state: Any) -> None:
        self.by_state[id(state)] = Part(optimizer, params, state)


def is_own(node: Any) -> bool:
    return isinstance(node, tuple) and LEAF_COUNT in getattr(node, "_fields", ())


def _own_states(state: Any) -> list[Any]:
    return list(filter(is_own, jax.tree.leaves(state, is_leaf=is_own)))


class Fresh:
    """A transformation's fresh state, and our parts of it."""

    def __init__(self, tx: Any, params: Any) -> None:
        with listening(_Parts()) as listener:
            self.state = tx.init(params)
        states = _own_states(self.state)
        if not states or any(id(state) not in listener.by_state for state in states):
            raise ValueError(
                "tx must be, or wrap, an optax_ext optimizer whose init is not jitted."
            )
        self.parts = [listener.by_state[id(state)] for state in states]
        self.optimizers: dict[str, Optimizer] = {}
        for part in self.parts:
            for name in float_leaves(part.params):
                if self.optimizers.setdefault(name, part.optimizer) is not part.optimizer:
                    raise ValueError(
                        f"Two optimizers in tx keep state for {name}. Convert each alone."
                    )

    def slots(self, name: str) -> list[str]:
        return [slot.name for slot in self.optimizers[name].options.rule.slots]

    def filled(self, run: Run) -> Any:
        """The state that continues `run`."""
        check_same_entries("The run", run, self.optimizers, "Pass the parameters that it trained.")
        states = {id(part.state): _write(part, run) for part in self.parts}
        return jax.tree.map(lambda node: states.get(id(node), node), self.state, is_leaf=is_own)


def _on_leaf(
    function: Any, formats: Formats, param: jax.Array, arrays: Arrays, results: Any
) -> Arrays:
    placement = Placement.of(param)

    def specs(names: Any) -> Any:
        return {
            k: _state.scale_spec(placement, param.shape) if is_scale(k) else placement.spec
            for k in names
        }

    runs_on = placement.for_blocks(param.shape) if formats.has_blocks else placement
    return on_shards(
        function, runs_on, (param, arrays), (placement.spec, specs(arrays)), specs(results)
    )


@functools.partial(jax.jit, static_argnums=0)
def _decode(formats: Formats, param: jax.Array, stored: Arrays) -> Arrays:
    def decode(param: jax.Array, stored: Arrays) -> Arrays:
        values = formats.decode(stored, whole.whole_tile(param.shape))
        if formats.master:
            values[MASTER] = formats.master.decode(param.astype(jnp.float32), stored[MASTER])
        return values

    return _on_leaf(decode, formats, param, stored, [name for name in stored if not is_scale(name)])


@functools.partial(jax.jit, static_argnums=0)
def _encode(formats: Formats, param: jax.Array, values: Arrays) -> Arrays:
    def encode(param: jax.Array, values: Arrays) -> Arrays:
        if param.dtype.kind == "c":
            return {
                slot.name: (
                    values[slot.name] if format.dtype.kind == "c" else values[slot.name].real
                ).astype(format.dtype)
                for slot, format in formats.moments
            }
        values = {name: x.astype(formats.working_dtype) for name, x in values.items()}
        stored = formats.encode(values, None, whole.whole_tile(param.shape), {})
        if formats.master:
            weight = param.astype(jnp.float32)
            exact = values.get(MASTER, weight)
            # Formats break ties differently, and the weight must stay its master's rounding.
            for share in (1 - 2.0**-14, 1 - 2.0**-7, 0):
                fallback = weight + (exact - weight) * share if share else weight
                exact = jnp.where(formats.master.encode(exact, None)[0] == weight, exact, fallback)
            stored[MASTER] = formats.master.encode(exact, None)[1]
        return stored

    return _on_leaf(encode, formats, param, values, formats.layout(param.shape))


def placed_like(x: Any, like: jax.Array) -> jax.Array:
    is_spread = len(like.sharding.device_set) > 1
    return jax.device_put(x, like.sharding) if is_spread or like.committed else jnp.asarray(x)


def _write(part: Part, run: Run) -> Any:
    options, tree = part.optimizer.options, Tree.of(part.params)
    rule, new = options.rule, _state.unpack(options, tree, part.state)
    mine = {name: run[name] for name in float_leaves(part.params)}
    if not mine:
        return part.state
    if rule.corrects_bias and not options.per_leaf_count:
        check_one_count(mine, "Pass per_leaf_count=True to continue this run.")

    def tallies(history: History, fresh: Arrays) -> Arrays:
        known = rule.tallies(part.optimizer.hyper, history.updates) | history.tallies
        return {name: jnp.asarray(known[name], fresh[name].dtype) for name in rule.tally_names}

    for position, name in enumerate(leaf_names(tree)):
        if not new.stored[position]:
            continue
        history, param = mine[name], jnp.asarray(tree.leaves[position])
        slots = [slot.name for slot in rule.slots]
        check_same_entries(
            f"The state of {name}", history.moments, slots, "Use the same algorithm and amsgrad."
        )
        check_same_meaning(name, history, param, like_optax=rule.couples_complex_parts)
        values = history.moments | ({} if history.master is None else {MASTER: history.master})
        for key, x in values.items():
            check_shape(
                f"The {key} of {name}", np.shape(x), param.shape, "Pass the run's parameters."
            )
        formats = options.formats(param.shape, param.dtype, name)
        new.stored[position] = _encode(
            formats, param, {k: placed_like(x, param) for k, x in values.items()}
        )
        if counters := new.counters[position]:
            new.counters[position] = tallies(history, counters) | {
                LEAF_COUNT: jnp.int32(history.updates)
            }

    latest = max(mine.values(), key=lambda history: history.steps)
    new.count, new.skipped = jnp.int32(latest.steps), jnp.int32(latest.skipped)
    if new.tallies:
        new.tallies = tallies(latest, new.tallies)
    state = _state.pack(
        options, tree, new, part.state.tags, with_master=part.state.master is not None
    )
    return jax.tree.map(placed_like, state, part.state)


def read(state: Any, tx: Any, params: Any) -> Run:
    """The run that `state`, a state of `tx`, holds."""
    parts: list[Part] = []
    jax.eval_shape(lambda: parts.extend(Fresh(tx, params).parts))
    states, weights = _own_states(state), float_leaves(params)
    if len(states) != len(parts):
        raise ValueError(
            f"The state holds {len(states)} optax_ext states, but tx has {len(parts)}. "
            "Pass the transformation that it belongs to."
        )
    run = {}
    for part, own in zip(parts, states, strict=True):
        options = part.optimizer.options
        _state.check_kind(options, own)
        tree = Tree.of(getattr(own, options.rule.slots[0].name))
        old = _state.unpack(options, tree, own)
        names = leaf_names(tree)
        trained = [name for name, stored in zip(names, old.stored, strict=True) if stored]
        check_same_entries(
            "The state", trained, float_leaves(part.params), "Pass the run's parameters."
        )
        for name, stored, counters in zip(names, old.stored, old.counters, strict=True):
            if not stored:
                continue
            param = jnp.asarray(weights[name])
            formats = options.formats(param.shape, param.dtype, name)
            _state.check_leaf(formats, param.shape, stored, name)
            moments = _decode(formats, param, stored)
            run[name] = History(
                master=moments.pop(MASTER, None),
                moments=moments,
                updates=int(counters.pop(LEAF_COUNT, old.count)),
                steps=int(old.count),
                skipped=int(old.skipped),
                tallies=old.tallies | counters,
                like_optax=options.rule.couples_complex_parts,
            )
    return run
