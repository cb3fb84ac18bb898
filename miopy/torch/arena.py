"""Lays out, in one allocation, buffers that are each needed for a while."""

from miopy.solvers.common.grid import round_up

# As PyTorch's allocator gives.
_ALIGNMENT = 512


class Arena:
    def __init__(self) -> None:
        self.nbytes = 0
        # Where each buffer that is in use ends, by where it starts.
        self._ends: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        """The first offset with that much room. Nothing is taken for no bytes."""
        start = 0
        for taken, end in sorted(self._ends.items()):
            if taken - start >= nbytes:
                break
            start = end
        if nbytes:
            self._ends[start] = start + round_up(nbytes, _ALIGNMENT)
            self.nbytes = max(self.nbytes, self._ends[start])
        return start

    def give_back(self, *offsets: int) -> None:
        for offset in offsets:
            del self._ends[offset]
