"""What is known about the place where a program will run."""

import dataclasses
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

    @classmethod
    def of_device(cls, device: Any, *, partitioned: bool, interpret: bool = False) -> "Target":
        platform = device.platform
        if platform == "gpu":
            platform = "rocm" if str(device.compute_capability).startswith("gfx") else "cuda"
        return cls(platform, device, partitioned, interpret=interpret)
