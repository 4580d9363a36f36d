"""What kernels allocate with malloc and new. It outlives the launch."""

from __future__ import annotations

import bisect
from collections import deque
from dataclasses import replace

from gpuemu_ptx.engine.spans import Span, new_span

MAX_ALLOCATION_BYTES = 1 << 30  # a larger request gets a null pointer
_QUARANTINED = 4096  # freed allocations whose addresses are not used again


class Heap:
    def __init__(self) -> None:
        self._spans: dict[int, Span] = {}
        self._addresses: list[int] = []
        self._freed: deque[int] = deque()

    def allocate(self, size: int, what: str) -> int:
        if not 0 < size <= MAX_ALLOCATION_BYTES:
            return 0
        span = new_span(size, written=False, what=what)
        self._spans[span.buffer.address] = span
        bisect.insort(self._addresses, span.buffer.address)
        return span.buffer.address

    def free(self, span: Span, what: str) -> Span:
        freed = self._spans[span.buffer.address] = replace(span, freed=True, what=what)
        self._freed.append(span.buffer.address)
        if len(self._freed) > _QUARANTINED:
            oldest = self._freed.popleft()
            del self._spans[oldest], self._addresses[bisect.bisect_left(self._addresses, oldest)]
        return freed

    def find(self, address: int) -> Span | None:
        index = bisect.bisect(self._addresses, address)
        span = self._spans[self._addresses[index - 1]] if index else None
        return span if span and address - span.buffer.address < span.buffer.nbytes else None


HEAP = Heap()
