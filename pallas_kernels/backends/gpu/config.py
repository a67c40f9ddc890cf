"""The sizes of the GPU kernels' tiles and launches.

The last bits of a result may depend on them: they set the order of a sum, and the compiler may
contract other products and sums in another shape of tile.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax

_SHARES = (2, 4, 8, 16, 32, 64)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    elements_per_thread: int = 8
    """With more, codes need so many registers that too few programs run side by side."""
    loads_per_thread_in_a_sum: int = 8
    """A sum has one operand, so it needs more loads in flight than an update."""
    ragged_rows: int = 32
    """The rows of a tile whose blocks do not line up with its flat memory."""
    most_tasks: int = 40
    """In one launch."""
    most_tasks_after_backward_pass: int = 25
    """Each gradient stays in memory until its launch has all."""
    fewest_elements_alone: int = 2**24
    """A task this large gets a launch of its own after a backward pass, to free its gradient."""
    strips: int = 2
    """A product whose result is symmetric is cut into this many, to leave out its mirror image."""
    shortest_side_in_strips: int = 2048

    def __post_init__(self) -> None:
        if self.elements_per_thread not in _SHARES:
            raise ValueError(f"elements_per_thread must be one of {_SHARES}.")
        if self.ragged_rows % 4 or min(dataclasses.astuple(self)) < 1:
            raise ValueError("Each size must be positive, and ragged_rows a multiple of 4.")


_current = contextvars.ContextVar("gpu_config", default=Config())  # noqa: B039


def current() -> Config:
    return _current.get()


@contextlib.contextmanager
def using(config: Config) -> Iterator[None]:
    """For a benchmark. JAX's caches know nothing of the config, so they are cleared."""
    token = _current.set(config)
    jax.clear_caches()
    try:
        yield
    finally:
        _current.reset(token)
        jax.clear_caches()
