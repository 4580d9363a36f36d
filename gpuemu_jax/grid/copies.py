"""A TPU's asynchronous copies within one chip, and the semaphores that say when they are over."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from gpuemu_core.sdk.basics import KernelFault
from gpuemu_jax.grid.cursor import Cursor
from gpuemu_jax.grid.references import Ref


@dataclass
class _Semaphore:
    count: int = 0  # For copies it counts bytes, and cannot tell whose.
    copies: list[tuple[Ref, Ref]] = field(default_factory=list)
    if_left: KernelFault | None = None


class Semaphores:
    """Each core has its own, so a worker cannot wait for another's copy."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._all: dict[tuple[object, int, int], _Semaphore] = defaultdict(_Semaphore)

    def start_copy(self, source: Ref, target: Ref, semaphore: Ref, *, adds: bool) -> None:
        """The values move at once. Until the wait, nothing may tell."""
        size = target.nbytes
        if target.at.size and target.at.min() < 0:  # The rest of a tile is nobody's.
            source, target = (ref.view([], target.at >= 0) for ref in (source, target))
        values = source.read()
        target.write(values + target.read() if adds else values)
        _count(source, target, 1)
        self._raise(semaphore, size, f"starts a copy to {target.name} that is never waited for")
        self._find(semaphore).copies.append((source, target))

    def signal(self, semaphore: Ref, count: int) -> None:
        self._raise(semaphore, count, f"signals {semaphore.name}, and nothing waits for that")

    def value(self, semaphore: Ref) -> int:
        return self._find(semaphore).count

    def wait(self, semaphore: Ref, count: int, *, takes: bool = True) -> None:
        found = self._find(semaphore)
        if found.count < count:
            by = "any program along its own sequential axes" if self._cursor.has_many_workers else "anything"
            what = f"waits for ever: {semaphore.name} must reach {count}, and only {found.count} was sent by {by}"
            raise self._cursor.fault("timeout", what)
        found.count -= count * takes
        if not found.count:
            for source, target in found.copies:
                _count(source, target, -1)
            del self._all[self._key(semaphore)]

    def check_all_zero(self) -> None:
        for semaphore in self._all.values():
            if semaphore.count and semaphore.if_left:
                raise semaphore.if_left

    def _raise(self, semaphore: Ref, count: int, what: str) -> None:
        found = self._find(semaphore)
        found.count += count
        found.if_left = self._cursor.fault("crash", f"{what}: a kernel must end with its semaphores at zero")

    def _find(self, semaphore: Ref) -> _Semaphore:
        return self._all[self._key(semaphore)]

    def _key(self, semaphore: Ref) -> tuple[object, int, int]:
        return semaphore.memory, semaphore.at.item(), self._cursor.worker


def _count(source: Ref, target: Ref, change: int) -> None:
    source.memory.count_copy(source.at[source.at >= 0], change, is_target=False)
    target.memory.count_copy(target.at[target.at >= 0], change, is_target=True)
