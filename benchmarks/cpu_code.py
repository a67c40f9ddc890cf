"""Reads the machine code that the CPU kernel gets on any processor, without running it."""

import dataclasses
import re
from typing import Any
from unittest import mock

import jax

import optax_ext
from pallas_kernels.backends.cpu import handler, machine
from pallas_kernels.backends.cpu.machine import Processor
from pallas_kernels.backends.cpu.trace import Signature

ZEN3 = Processor("x86_64-unknown-linux-gnu", "znver3", "+avx2,+fma,+f16c")
GRAVITON = Processor("aarch64-unknown-linux-gnu", "neoverse-n1")
APPLE = Processor("arm64-apple-darwin", "apple-m1")


def signatures(tx: Any, dtype: str) -> list[Signature]:
    """Those of the kernels of a step on one leaf."""
    params = jax.ShapeDtypeStruct((64, 128), dtype)
    step = jax.jit(lambda params: optax_ext.step(tx, params, tx.init(params), params))
    with mock.patch.object(machine, "register", wraps=machine.register) as register:
        step.lower(params)
    found = (call.args[0] for call in register.call_args_list)
    return list(dict.fromkeys(x for x in found if x.body.__module__.startswith("optax_ext")))


def loops(signature: Signature, processor: Processor) -> dict[int, list[str]]:
    """The instructions of the function that runs the body, by how deep in its loops they lie."""
    source = str(handler.build(dataclasses.replace(signature, tuning=processor.tuning)))
    module, target = machine.optimise(source, processor)
    target.set_asm_verbosity(True)
    function = re.search(r"^_?tiles:.*?End function", target.emit_assembly(module), re.M | re.S)
    by_depth: dict[int, list[str]] = {}
    for block in re.split(r"^(?:\.?LBB\w+|\S+ %bb\.\d+):", function[0], flags=re.M):
        depth = re.search(r"(?:in Loop: \S+|Loop Header:) Depth=(\d)", block)
        if depth:
            by_depth.setdefault(int(depth[1]), []).extend(re.findall(r"^\t([a-z].*)", block, re.M))
    return by_depth


def instructions_per_element(signature: Signature, processor: Processor) -> float:
    tuned = dataclasses.replace(signature, tuning=processor.tuning)
    elements = {1: tuned.tile, 2: tuned.span}
    return sum(len(code) / elements[depth] for depth, code in loops(signature, processor).items())
