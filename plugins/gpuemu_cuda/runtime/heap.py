"""The memory that the runtime hands out, and keeps watching after it is freed."""

from __future__ import annotations

import bisect
import ctypes
import mmap
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpuemu_device.buffers import UNWRITTEN, Buffer, View
from gpuemu_device.streams.launches import ENGINE_MEMORY
from gpuemu_ptx.engine.frames import aligned
from gpuemu_ptx.engine.spans import Span

Kind = Literal["device", "managed", "pinned", "registered", "variable", "tensor"]

# Freed addresses are not handed out again until this many more blocks, or bytes, have been freed.
QUARANTINED_BLOCKS = 16384
QUARANTINED_BYTES = 1 << 40
# Repeated, these bytes are a NaN in every float format of two bytes or more.
POISON = b"\xf5\xff"
MAX_POISONED_BYTES = 256 << 20
# Watching the host costs time by the page at every call. So after its first few uses, a block that is larger
# than this has only its beginning hidden, or if it is managed, counts as written.
CLOSELY_WATCHED_USES = 4
ALWAYS_WATCHED_BYTES = 256 << 10

_POISON_WORD = int.from_bytes(POISON * 4, "little")
_NO_ACCESS, _ACCESS = 0, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_NORESERVE = 0x4000
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


@dataclass(eq=False)
class Block:
    span: Span
    kind: Kind
    mapped: int = 0  # bytes, if the pages are ours
    hidden: int = 0  # so many bytes at its beginning fault when the host touches them
    uses: int = 0
    is_a_graphs: bool = False  # each launch of the graph allocates it again, at the same address

    @property
    def buffer(self) -> Buffer:
        return self.span.buffer

    @property
    def host_sees(self) -> bool:
        return self.kind in ("managed", "pinned", "registered")

    def __str__(self) -> str:
        what = self.span.name or ("a tensor" if self.kind == "tensor" else f"{self.kind} memory")
        return f"{what} of {self.buffer.nbytes} bytes" + (f" ({self.span.what})" if self.span.what else "")


def whole(buffer: Buffer) -> View:
    return View(buffer, "uint8", 0, (buffer.nbytes,), (1,))


class Heap:
    def __init__(self) -> None:
        self.used = 0  # bytes of the device's memory
        self.watchers: list[Callable[[int, int], None]] = []  # told where each new block of that lies
        self._starts: list[int] = []
        self._blocks: dict[int, Block] = {}
        self._quarantine: deque[Block] = deque()
        self._quarantined = 0
        self._shown: set[Block] = set()

    def allocate(self, size: int, kind: Kind, where: str, *, hidden: bool = False) -> Block | None:
        """A spare page follows each block, so that a pointer just past its end is in no other."""
        mapped = aligned(size, mmap.PAGESIZE) + mmap.PAGESIZE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        address = _libc.mmap(None, mapped, _NO_ACCESS if hidden else _ACCESS, flags, -1, 0)
        if address == -1:
            return None
        # The host writes managed memory unseen, so only the poison's going shows that it did.
        poisoned = kind == "managed" and size <= MAX_POISONED_BYTES
        buffer = Buffer(address, size, written=not (poisoned or kind == "device"))
        if poisoned:
            _words(buffer)[:] = _POISON_WORD
        if kind == "device":
            self.used += size
            for watcher in self.watchers:
                watcher(address, size)
        return self.add(Block(Span(buffer, f"allocated at {where}"), kind, mapped, mapped if hidden else 0))

    def add(self, block: Block) -> Block:
        if block.buffer.address not in self._blocks:
            bisect.insort(self._starts, block.buffer.address)
        self._blocks[block.buffer.address] = block
        ENGINE_MEMORY[block.buffer] = block.host_sees
        return block

    def remove(self, block: Block) -> None:
        del self._starts[bisect.bisect_left(self._starts, block.buffer.address)]
        del self._blocks[block.buffer.address]

    def free(self, block: Block, where: str) -> None:
        buffer = block.buffer
        self.used -= buffer.nbytes if block.kind == "device" else 0
        whole(buffer).mark_written()
        block.span = replace(block.span, what=f"{block.span.what}, freed at {where}", freed=True)
        _libc.madvise(buffer.address, block.mapped, mmap.MADV_DONTNEED)
        _libc.mprotect(buffer.address, block.mapped, _NO_ACCESS)
        self._quarantine.append(block)
        self._quarantined += block.mapped
        while len(self._quarantine) > QUARANTINED_BLOCKS or self._quarantined > QUARANTINED_BYTES:
            oldest = self._quarantine.popleft()
            self._quarantined -= oldest.mapped
            self.remove(oldest)
            _libc.munmap(oldest.buffer.address, oldest.mapped)

    def live(self) -> list[Block]:
        return [block for block in self._blocks.values() if not block.span.freed]

    def around(self, address: int) -> Block | None:
        """The block that holds an address, or whose spare bytes do."""
        index = bisect.bisect_right(self._starts, address) - 1
        if index < 0:
            return None
        block = self._blocks[self._starts[index]]
        return block if address - block.buffer.address < (block.mapped or block.buffer.nbytes) else None

    def show(self, block: Block) -> None:
        """Makes a block's bytes and their states fit to use, until `hide`."""
        if block in self._shown or block.span.freed:
            return
        self._shown.add(block)
        block.uses += 1
        closely = block.uses <= CLOSELY_WATCHED_USES or block.buffer.nbytes <= ALWAYS_WATCHED_BYTES
        if block.hidden:
            _libc.mprotect(block.buffer.address, block.hidden, _ACCESS)
            block.hidden = block.hidden if closely else ALWAYS_WATCHED_BYTES
        elif block.host_sees and not block.buffer.defined:
            _notice_host_writes(block, closely=closely)

    def hide(self) -> None:
        while self._shown:
            block = self._shown.pop()
            if block.hidden:
                _libc.mprotect(block.buffer.address, block.hidden, _NO_ACCESS)


def _words(buffer: Buffer) -> np.ndarray:
    memory = (ctypes.c_uint64 * -(-buffer.nbytes // 8)).from_address(buffer.address)
    return np.frombuffer(memoryview(memory), np.uint64)


def _notice_host_writes(block: Block, *, closely: bool) -> None:
    """Eight bytes at a time, which data does not equal by chance."""
    view = whole(block.buffer)
    kept = np.uint8(~UNWRITTEN & 0xFF)  # the bits of each state that stay
    if closely and block.mapped and (poisoned := _words(block.buffer) == _POISON_WORD).any():
        states = view.states() & np.repeat(kept | poisoned * np.uint8(UNWRITTEN), 8)[: view.shape[0]]
    else:
        states = view.states() & kept
    if states.any():
        view.set_states(states)
    else:
        view.mark_written()
