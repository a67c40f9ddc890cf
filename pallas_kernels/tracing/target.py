"""What is known about the place where a program will run."""

import dataclasses
import re
from typing import Any


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform of None stands for a portable program, such as a step under `vmap`."""

    platform: str | None = None
    device: Any = None
    """None for an exported program, which may run on any chip of its platform."""
    partitioned: bool = False
    """Whether XLA will split the program over devices, which it cannot do to a kernel."""
    in_place: bool = True
    """Whether a kernel can overwrite its operands without XLA copying them first."""
    interpret: bool = False
    """Whether a Pallas interpreter stands in for the chip."""
    needs_only_types: bool = False
    """Whether the program is traced for the types of its results, and will never run."""

    @classmethod
    def of_device(cls, device: Any, *, partitioned: bool, interpret: bool = False) -> "Target":
        platform = _gpu_platform(device) if device.platform == "gpu" else device.platform
        return cls(platform, device, partitioned, interpret=interpret)

    def on_shards(self, is_mapped: bool) -> "Target":
        """The target within a `shard_map` over all mesh axes, if there is one."""
        return dataclasses.replace(self, partitioned=False) if is_mapped else self

    @property
    def can_run(self) -> bool:
        """Whether the device is really there, rather than described to a compiler."""
        if self.device is None or self.interpret:
            return False
        return self.device in self.device.client.local_devices()


def _gpu_platform(device: Any) -> str:
    """JAX calls CUDA, ROCm and oneAPI devices "gpu" alike. Their runtime's version tells."""
    runtime = getattr(getattr(device, "client", None), "platform_version", "")
    # A client that only compiles may name the chip instead, as under JAX 0.11.2.
    maker = re.search("cuda|rocm|oneapi", runtime.lower().replace("nvidia", "cuda"))
    return maker[0] if maker else "this GPU"
