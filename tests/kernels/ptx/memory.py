"""The global memory of one launch, with a record of who touched what."""

import numpy as np

_GAP = 256
_FIRST_ADDRESS = 2**40


class Fault(Exception):
    """The kernel did what a GPU would not allow, or would answer by chance."""


class Memory:
    """Buffers of these sizes. Pages that nothing touches take no room, so they may be huge."""

    def __init__(self, sizes):
        spans = [-(-size // _GAP) * _GAP + _GAP for size in sizes]
        self._starts = np.cumsum([0, *spans[:-1]])
        self._ends = self._starts + sizes
        self.bytes = np.zeros(sum(spans), np.uint8)
        self._accesses = []

    def buffer(self, number):
        return self.bytes[self._starts[number] : self._ends[number]]

    def address(self, number):
        return _FIRST_ADDRESS + int(self._starts[number])

    def touch(self, addresses, blocks, *, writes):
        """The positions in `bytes` of these addresses, of which each thread has a row."""
        positions = addresses - _FIRST_ADDRESS
        buffers = np.searchsorted(self._starts, positions, side="right") - 1
        if (positions < 0).any() or (positions >= self._ends[buffers]).any():
            raise Fault("an access is out of bounds")
        columns = np.broadcast_arrays(positions, blocks[:, None], writes)
        self._accesses.append(np.reshape(columns, (3, -1)))
        return positions

    def _record(self):
        return np.concatenate([np.zeros((3, 0), int), *self._accesses], axis=1)

    def offsets(self, number, *, written):
        """The bytes of a buffer that were written, or else read."""
        positions, _, writes = self._record()
        inside = (positions >= self._starts[number]) & (positions < self._ends[number])
        return np.unique(positions[inside & (writes == written)]) - self._starts[number]

    def check_no_race(self):
        positions, blocks, writes = self._record()
        order = np.argsort(positions)
        positions, blocks, writes = positions[order], blocks[order], writes[order]
        is_shared = (np.diff(positions) == 0) & (np.diff(blocks) != 0)
        if np.isin(positions[1:][is_shared], positions[writes == 1]).any():
            raise Fault("two blocks touch the same byte, and one of them writes it")
