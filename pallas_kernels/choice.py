"""Which backend takes a task, and why."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target
from pallas_kernels.task import BLOCK, Task

_PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}
_DTYPES = {"float32", "bfloat16", "float16", "int32", "int16", "int8"}
_GPU_GENERATIONS = (9, 10)  # Hopper and data-centre Blackwell.
_OLDEST_JAX_FOR_GPU = (0, 11, 2)


class Choice(NamedTuple):
    backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Request:
    """The backend that the caller wants: "auto", "xla", "gpu" or "tpu"."""

    backend: str = "auto"
    interpret: bool = False

    def choose(self, task: Task, target: Target) -> Choice:
        """Raises if a forced backend cannot run on the target at all."""
        if self.backend == "xla":
            return Choice("xla", 'backend="xla"')
        forced = self.backend != "auto"
        native = {platform: name for name, platform in _PLATFORMS.items()}.get(
            target.platform or ""
        )
        kernel = self.backend if forced else native
        if kernel is None or (target.platform is None and not self.interpret):
            return Choice("xla", f"no kernel for {target.platform or 'a portable program'}")
        if obstacle := self._obstacle(kernel, target):
            if not forced:
                return Choice("xla", obstacle)
            raise ValueError(f'backend="{kernel}" cannot run: {obstacle}. Use backend="auto".')
        if not forced and task.fusible and not task.blocks:
            return Choice("xla", "XLA fuses this with the operations around it")
        objection = _objection(task, target) or (
            _gpu_objection(task) if kernel == "gpu" else _tpu_objection(task, target, forced)
        )
        if objection:
            return Choice("xla", objection)
        return Choice(kernel, "Pallas kernel, " + ("interpreted" if self.interpret else "in place"))

    def _obstacle(self, kernel: str, target: Target) -> str | None:
        if kernel == "gpu" and jax.__version_info__ < _OLDEST_JAX_FOR_GPU:
            return f"the GPU kernel needs JAX 0.11.2 or newer, not {jax.__version__}"
        if self.interpret:
            return None
        if target.platform != _PLATFORMS[kernel]:
            return f"the step is compiled for {target.platform}, where it needs interpret=True"
        if target.device is None:
            return "an exported program may run on any chip" if self.backend == "auto" else None
        if kernel == "gpu":
            capability = target.device.compute_capability
            if int(capability.split(".")[0]) not in _GPU_GENERATIONS:
                return f"the GPU kernel needs compute capability 9 or 10, not {capability}"
        return None


def _objection(task: Task, target: Target) -> str | None:
    if target.partitioned:
        return "a kernel would gather it: use an explicit mesh or pass shardings= to step"
    if not all(isinstance(side, int) for side in task.shape):
        return "its shape is symbolic"
    if task.size == 0:
        return "it is empty"
    if task.size >= 2**31:
        return "the kernels index with 32 bits"
    if foreign := sorted({x.dtype.name for x in task.operands.values()} - _DTYPES):
        return f"the kernels do not take {foreign[0]}"
    return None


def _gpu_objection(task: Task) -> str | None:
    if task.blocks and not task.has_flat_blocks:
        width = task.shape[-1]
        if width < BLOCK or task.size // width < 4:
            return f"ragged blocks need at least 4 rows and {BLOCK} columns"
    return None


def _tpu_objection(task: Task, target: Target, forced: bool) -> str | None:
    from pallas_kernels import tpu

    if any(x.dtype == jnp.float16 for x in task.elements.values()):
        return "TPU kernels cannot load float16"
    rank = len(task.shape)
    if rank < 2 and not forced:
        return "a TPU kernel would need it copied into two dimensions"
    order, *others = tpu.axis_orders(task, target.device)
    if others:
        return "the TPU stores its arrays in different layouts"
    if task.blocks and rank - 1 not in order[-2:]:
        return "the TPU stores the elements of a block far apart"
    return None
