"""PTX's syntax and types."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

TYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(jnp.bfloat16),
    "pred": np.dtype("uint8"),
}
PAIRS = {"bf16x2": "bf16", "f16x2": "f16", "f32x2": "f32"}


class Instruction(NamedTuple):
    parts: list[str]
    """The opcode, such as ["ld", "global", "f32"]."""
    operands: list[str]
    guard: str | None = None

    def __str__(self):
        return f"{'.'.join(self.parts)} {', '.join(self.operands)}"


def parse(ptx):
    """The instructions of the entry function, and the position of each label."""
    entry = re.sub(r"//.*|^\s*\.loc.*", "", ptx[ptx.index(".entry") :], flags=re.MULTILINE)
    body = entry[entry.index("{") + 1 : entry.index("\n}")]
    body = re.sub(r"^\s*([$.\w]+):(?!:)", r"\1:;", body, flags=re.MULTILINE)
    code, labels = [], {}
    for statement in (x.strip().lstrip("{} \t\n") for x in body.split(";")):
        if statement.endswith(":"):
            labels[statement[:-1]] = len(code)
        elif statement.startswith(".branchtargets"):
            code.append(Instruction(["targets"], re.findall(r"\$\w+", statement)))
        elif "used_bytes_mask" in statement:
            code.append(Instruction(["used"], re.findall(r"0x\w+", statement)))
        elif statement and not statement.startswith("."):
            match = re.match(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL)
            guard, opcode, rest = match.groups()
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
            code.append(Instruction(opcode.split("."), operands, guard))
    return code, labels


def members(operand):
    """The registers or constants of a vector such as "{%r1, %r2}"."""
    return re.findall(r"[-%.$\w]+", operand)
