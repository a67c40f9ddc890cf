"""How `step`, `explain` and `interop` reach our transformations inside any Optax wrapper.

It is a context variable rather than an extra argument, which some wrappers drop or reject.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from optax_ext._leaf import Leaf
    from optax_ext._transformation import Optimizer


class Move(NamedTuple):
    """What a transformation did with one leaf."""

    path: str
    param: Any
    update: Any
    new_param: Any
    """None unless the transformation wrote the parameter itself."""
    leaf: "Leaf | None"
    """None if the leaf was left untouched."""
    scalars: Any = None


class Listener:
    """The default, under a plain `init` or `update`."""

    def initialised(self, optimizer: "Optimizer", params: Any, state: Any) -> None:
        pass

    def wants_params(self) -> bool:
        """Whether the update that now begins should write the parameters itself."""
        return False

    def sharding(self, path: str) -> Any:
        return None

    def updated(self, optimizer: "Optimizer", moves: list[Move]) -> None:
        pass


L = TypeVar("L", bound=Listener)
current = contextvars.ContextVar("listener", default=Listener())  # noqa: B039 (it has no state)


@contextlib.contextmanager
def listening(listener: L) -> Iterator[L]:
    token = current.set(listener)
    try:
        yield listener
    finally:
        current.reset(token)
