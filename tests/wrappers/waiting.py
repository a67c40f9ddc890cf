"""A complete wrapper, as docs/architecture.md describes it: it holds back the first few calls."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ext._src.chains.driver import for_optax
from optax_ext._src.chains.foreign import ours
from optax_ext._src.contract.transformation import Wrapper


class WaitingState(NamedTuple):
    inner_state: Any
    calls: jax.Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Waiting(Wrapper):
    calls: int

    def fresh_state(self, params):
        return WaitingState(self.tx.init(params), jnp.zeros((), jnp.int32))

    def prepare(self, grads, state, params, extra):
        inner = ours(self.tx).prepare(grads, state.inner_state, params, extra)

        def finish(verdict):
            finished = inner.finish(verdict)
            new = WaitingState(finished.state, state.calls + 1)
            return dataclasses.replace(finished, state=new)

        skips = (*inner.guards.skips, state.calls < self.calls)
        guards = dataclasses.replace(inner.guards, skips=skips)
        return dataclasses.replace(inner, guards=guards, finish=finish)


def waiting(tx, calls):
    return for_optax(Waiting(tx=tx, calls=calls))
