"""Whether the program that JAX is lowering has buffers that a kernel may overwrite.

XLA protects any other operand of an in-place kernel with a copy, which nearly doubles the bytes
that a step moves. A wrong answer here costs such copies, and never changes a result.
"""

import traceback
from typing import Any

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")


def _donates(main: Any) -> bool:
    arguments = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    return any(mark in argument for argument in arguments for mark in _DONATED)


def _inside_loop() -> bool:
    # JAX attaches a loop to the module only once it is finished, so only the call stack shows it.
    return any(frame.f_code.co_name == "_while_lowering" for frame, _ in traceback.walk_stack(None))


def may_overwrite(main: Any) -> bool:
    """A program, given as its MLIR function, owns its donated arguments, a loop what it carries."""
    return _donates(main) or _inside_loop()
