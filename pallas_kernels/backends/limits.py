"""Reasons to leave work to XLA that several backends share."""

from pallas_kernels.target import Target
from pallas_kernels.task import Task

_DTYPES = {"float32", "bfloat16", "float16", "int32", "int16", "int8"}


def other_platform(target: Target, platform: str) -> str | None:
    if target.interpret or target.platform == platform:
        return None
    return f"the step is compiled for {target.platform}, where this kernel needs interpret=True"


def beyond_32_bits(task: Task) -> str | None:
    if task.size >= 2**31:
        return "the kernels index with 32 bits"
    if foreign := sorted({x.dtype.name for x in task.operands.values()} - _DTYPES):
        return f"the kernels do not take {foreign[0]}"
    return None


def lost_fusion(task: Task) -> str | None:
    """XLA makes several passes over a task with blocks, which costs more than any fusion saves."""
    if task.fusible and not task.blocks:
        return "XLA fuses this with the operations around it"
    return None
