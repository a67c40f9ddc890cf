"""Runs a kernel, with each thread of the grid as one lane of a NumPy array."""

import numpy as np

from tests.kernels.ptx import arithmetic
from tests.kernels.ptx.memory import Fault
from tests.kernels.ptx.text import PAIRS, TYPES, members, parse

WARP = 32
_ALL_BYTES = -1


class Threads:
    """`pointers` are the kernel's parameters. A method `do_<name>` runs that instruction."""

    def __init__(self, ptx, blocks, block_size, pointers, memory):
        self.code, self.labels = parse(ptx)
        self.pointers, self.memory, self.block_size = pointers, memory, block_size
        self.count = len(blocks) * block_size
        self.block, thread = np.divmod(np.arange(self.count), block_size)
        special = {
            "%tid.x": thread,
            "%ctaid.x": np.array(blocks)[self.block],
            "%laneid": thread % WARP,
        }
        self.registers = {name: x.astype(np.uint64) for name, x in special.items()}
        self.shared = np.full((len(blocks), 4096), 0xFF, np.uint8)
        self.needed_bytes = _ALL_BYTES
        self.next = np.zeros(self.count, int)
        self.active = np.arange(self.count)

    def run(self):
        """The threads that are furthest behind go first, so those that branch apart meet again."""
        while (position := self.next.min()) < len(self.code):
            instruction = self.code[position]
            self.active = np.flatnonzero(self.next == position)
            self.next[self.active] += 1
            if instruction.guard:
                self.active = self.active[self.get(instruction.guard, "pred") == 1]
            if len(self.active):
                self.execute(instruction)
        self.memory.check_no_race()

    def execute(self, instruction):
        method = getattr(self, f"do_{instruction.parts[0]}", self.calculate)
        try:
            with np.errstate(all="ignore"):
                method(instruction.parts, *instruction.operands)
        except Exception as error:
            raise Fault(f"{instruction}: {error!r}") from error

    def get(self, operand, kind):
        if operand.startswith("!"):
            return self.get(operand[1:], kind) ^ np.uint8(1)
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        elif operand.startswith("__dynamic_shmem"):
            bits = np.zeros(len(self.active), np.uint64)
        else:
            is_float = operand.startswith(("0f", "0d"))
            number = int(operand[2:], 16) if is_float else int(operand.rstrip("U"), 0)
            bits = np.full(len(self.active), number % (2 if kind == "pred" else 2**64), np.uint64)
        return bits.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])

    def put(self, register, x):
        """A signed value is extended, as it is when it goes into a wider register."""
        x = np.ascontiguousarray(x, np.int64 if x.dtype.kind == "i" else None)
        if register not in self.registers:
            self.registers[register] = np.full(self.count, 0xDEADBEEFDEADBEEF, np.uint64)
        self.registers[register][self.active] = x.view(f"u{x.dtype.itemsize}")

    def do_ret(self, parts):
        self.next[self.active] = len(self.code)

    do_exit = do_ret

    def do_bra(self, parts, label):
        self.next[self.active] = self.labels[label]

    def do_brx(self, parts, choice, table):
        targets = np.array([self.labels[x] for x in self.code[self.labels[table]].operands])
        self.next[self.active] = targets[self.get(choice, "u32")]

    def do_fence(self, parts, *operands):
        """All threads see memory alike here."""

    do_targets = do_fence

    def do_bar(self, parts, *operands):
        if "warp" not in parts and (np.bincount(self.block[self.active]) % self.block_size).any():
            raise Fault("only some threads of a block reach a barrier")

    def do_used(self, parts, mask):
        """LLVM may widen the next load past an array's end, and says which bytes it needs."""
        self.needed_bytes = int(mask, 16)

    def locate(self, parts, operand, size, *, writes):
        """An array of bytes, and the index of each thread's share of it."""
        base, _, offset = operand[1:-1].partition("+")
        is_shared = any(part.startswith("shared") for part in parts)
        addresses = self.get(base, "s32" if is_shared else "s64") + int(offset or 0)
        if (addresses % size).any():
            raise Fault("an access is misaligned")
        blocks = self.block[self.active]
        if is_shared:
            return self.shared, (blocks[:, None], addresses[:, None] + np.arange(size))
        needed = [i for i in range(size) if self.needed_bytes >> i & 1]
        self.needed_bytes = _ALL_BYTES
        offsets = np.array([i if i in needed else needed[0] for i in range(size)])
        positions = self.memory.touch(addresses[:, None] + offsets, blocks, writes=writes)
        return self.memory.bytes, positions

    def do_ld(self, parts, target, source):
        if parts[1].startswith("param"):
            pointer = self.pointers[int(source[:-1].rpartition("_")[2])]
            self.put(target, np.full(len(self.active), pointer, np.uint64))
            return
        registers, dtype = members(target), TYPES[parts[-1]]
        space, index = self.locate(parts, source, len(registers) * dtype.itemsize, writes=False)
        for register, column in zip(registers, space[index].view(dtype).T, strict=True):
            self.put(register, column)

    def do_st(self, parts, target, source):
        data = np.stack([self.get(x, parts[-1]) for x in members(source)], 1).view(np.uint8)
        space, index = self.locate(parts, target, data.shape[1], writes=True)
        space[index] = data

    def do_mov(self, parts, target, source):
        """It may also pack several registers into one, or unpack one."""
        size, targets, sources = TYPES[parts[-1]].itemsize, members(target), members(source)
        kind = parts[-1] if len(sources) == 1 else f"b{8 * size // len(sources)}"
        packed = np.stack([self.get(x, kind) for x in sources], 1)
        columns = packed.view(f"u{size // len(targets)}").T
        for register, column in zip(targets, columns, strict=True):
            self.put(register, column)

    do_cvta = do_mov

    def do_cvt(self, parts, target, *sources):
        dtype, modifiers = TYPES[PAIRS.get(parts[-2], parts[-2])], set(parts[1:-2]) - {"rn", "ftz"}
        values = [self.get(x, parts[-1]) for x in reversed(sources)]
        for modifier in modifiers:
            values = [arithmetic.ROUNDINGS[modifier](x.astype(np.float64)) for x in values]
        if modifiers and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            values = [np.clip(np.nan_to_num(x), limits.min, limits.max) for x in values]
        packed = np.stack([x.astype(dtype) for x in values], 1)
        self.put(target, (packed.view(np.uint32) if len(values) == 2 else packed)[:, 0])

    def do_selp(self, parts, target, yes, no, choice):
        kind = parts[-1]
        self.put(
            target, np.where(self.get(choice, "pred"), self.get(yes, kind), self.get(no, kind))
        )

    def do_setp(self, parts, target, a, b, other=None):
        values = self.get(a, parts[-1]), self.get(b, parts[-1])
        result = arithmetic.compare(parts[1], *values).astype(np.uint8)
        if other:
            result = arithmetic.LOGIC[parts[2]](result, self.get(other, "pred"))
        self.put(target, result)

    def do_prmt(self, parts, target, a, b, selector):
        pool = np.stack([self.get(a, "b32"), self.get(b, "b32")], 1).view(np.uint8)
        nibbles = self.get(selector, "b32")[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
        picked = np.take_along_axis(pool, (nibbles & 7).astype(int), 1)
        signs = (picked >> 7) * np.uint8(255)
        self.put(target, np.where(nibbles & 8, signs, picked).view(np.uint32)[:, 0])

    def by_warp(self, operand, kind):
        if (np.bincount(self.active // WARP) % WARP).any():
            raise Fault("only some threads of a warp take part")
        return self.get(operand, kind).reshape(-1, WARP)

    def do_shfl(self, parts, target, source, lane, clamp, mask):
        assert clamp == "31"
        own = {"idx": 0, "bfly": np.arange(WARP)}[parts[2]]
        lanes = (self.by_warp(lane, "s32") ^ own) % WARP
        self.put(target, np.take_along_axis(self.by_warp(source, "b32"), lanes, 1).ravel())

    def do_redux(self, parts, target, source, mask):
        reduce = {"max": np.max, "min": np.min}[parts[2]]
        self.put(target, np.repeat(reduce(self.by_warp(source, parts[-1]), 1), WARP))

    def do_elect(self, parts, targets, mask):
        self.put(targets.split("|")[1], (self.active % WARP == 0).astype(np.uint8))

    def calculate(self, parts, target, *sources):
        kind = parts[-1]
        if kind in PAIRS:
            dtype = TYPES[PAIRS[kind]]
            both = f"b{16 * dtype.itemsize}"
            halves = [self.get(x, both).view(dtype) for x in sources]
            result = arithmetic.compute(parts, dtype, *halves).astype(dtype)
            self.put(target, result.view(TYPES[both]))
            return
        result_kind = f"{kind[0]}{2 * int(kind[1:])}" if "wide" in parts else kind
        counts_bits = parts[0] in ("shl", "shr", "bfe")
        kinds = (kind, "u32", "u32") if counts_bits else (kind, kind, result_kind)
        flush = arithmetic.flushed if "ftz" in parts else np.asarray
        values = [flush(self.get(x, own)) for x, own in zip(sources, kinds, strict=False)]
        dtype = TYPES[result_kind]
        self.put(target, flush(arithmetic.compute(parts, dtype, *values).astype(dtype)))
