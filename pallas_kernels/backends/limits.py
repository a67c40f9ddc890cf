"""Reasons to leave work to XLA that several backends share."""

from pallas_kernels.tasks.task import Source, Task
from pallas_kernels.tracing.target import Target

_DTYPES = {"float32", "bfloat16", "float16", "int32", "int16", "int8"}
_FEWEST_TO_FUSE = 2**16  # Below this, a launch of its own costs more than another pass.


def other_platform(target: Target, platform: str) -> str | None:
    if target.interpret or target.platform == platform:
        return None
    return f"the step is compiled for {target.platform}, where this kernel needs interpret=True"


def foreign_dtype(task: Task) -> str | None:
    if foreign := sorted({x.dtype.name for x in task.operands.values()} - _DTYPES):
        return f"the kernels do not take {foreign[0]}"
    return None


def lost_fusion(task: Task, *sources: Source) -> str | None:
    """`sources` are those that XLA fuses to advantage on this platform."""
    if task.blocks:  # XLA makes several passes over these, which costs more than any fusion saves.
        return None
    if task.fusible:
        return "XLA fuses this with the operations around it"
    if task.source in sources and task.size >= _FEWEST_TO_FUSE:
        maker = "backward product" if task.source == Source.PRODUCT else "operation"
        return f"XLA fuses this into the {maker} that makes the gradient"
    return None
