"""Random programs, judged by the sanitizer and by plain vector clocks that remember every access."""

import random

import numpy as np
import pytest

from gpuemu import KernelFault
from tests.ptx.engine.bench import Array, module_of, run

READ, WRITE, READ_SHARED, WRITE_SHARED, SYNC_WARP, SYNC_BLOCK, SYNC_WARPS, SIGNAL, WAIT = range(1, 10)
BLOCKS, WARPS, CELLS, EVENTS = 3, 3, 2, 60
THREADS = 32 * WARPS
ACTORS = [
    block * THREADS + warp * 32 + lane
    for block in range(BLOCKS)
    for warp in range(WARPS)
    for lane in range(3)
]


class Program:
    """It is written in one order in which it could run, so it cannot deadlock."""

    def __init__(self, seed, *, races, selective):
        self.selective = selective
        self.random = random.Random(seed)
        self.scripts = [[] for _ in range(BLOCKS * THREADS)]
        self.clocks = np.eye(BLOCKS * THREADS, dtype=np.int16)
        self.accesses, self.signals = [], []
        self.races_left = races
        self.actors = self.random.sample(ACTORS[: self.random.choice([3, 9, 27])], k=3) + self.random.sample(
            ACTORS, k=2
        )
        step = 0
        while step < EVENTS or self.races_left:
            step += 1
            thread = self.random.choice(self.actors)
            if self.random.random() < 0.6:
                self._access(thread, may_race=step > EVENTS // 2)
            else:
                others = [self._meet, self._signal, self._wait] * selective
                self.random.choice([self._meet, *others])(thread)

    def _access(self, thread, may_race):
        kind, cell = (
            self.random.choice([READ, READ, WRITE, READ_SHARED, READ_SHARED, WRITE_SHARED]),
            self.random.randrange(CELLS),
        )
        place, writes = (thread // THREADS if kind > WRITE else None, cell), kind in (WRITE, WRITE_SHARED)
        if any(
            at == place and (writes or wrote) and self.clocks[thread, other] < time
            for at, wrote, other, time in self.accesses
        ):
            if not (may_race and self.races_left):
                return
            self.races_left -= 1
        self.accesses.append((place, writes, thread, self.clocks[thread, thread]))
        self.scripts[thread].append((kind, cell))

    def _meet(self, thread):
        block, warp, lane = thread - thread % THREADS, thread - thread % 32, thread % 32
        mask = self.random.choice([-1, 1 << lane | 1 << self.random.randrange(3)]) if self.selective else -1
        other = block + (warp - block + 32) % THREADS
        step, threads = self.random.choice(
            [
                ((SYNC_WARP, mask), [warp + each for each in range(32) if mask >> each & 1]),
                ((SYNC_BLOCK, 0), range(block, block + THREADS)),
                (
                    (SYNC_WARPS, 1 + (warp - block) // 32),
                    [*range(warp, warp + 32), *range(other, other + 32)],
                ),
            ][: 2 + self.selective]
        )
        self.clocks[threads] = self.clocks[threads].max(axis=0)
        for each in threads:
            self.scripts[each].append(step)
            self.clocks[each, each] += 1

    def _signal(self, thread):
        self.scripts[thread].append((SIGNAL, len(self.signals)))
        self.signals.append(self.clocks[thread].copy())
        self.clocks[thread, thread] += 1

    def _wait(self, thread):
        if self.signals:
            flag = self.random.randrange(max(0, len(self.signals) - 3), len(self.signals))
            self.scripts[thread].append((WAIT, flag))
            self.clocks[thread] = np.maximum(self.clocks[thread], self.signals[flag])

    def finding(self):
        length = max(map(len, self.scripts))
        scripts = Array([script + [(0, 0)] * (length - len(script)) for script in self.scripts])
        memory = Array([0] * CELLS), Array([0] * (len(self.signals) + 1)), Array(size=BLOCKS * THREADS)
        kernel = module_of("scripted.cu").kernel("selective" if self.selective else "whole")
        assert kernel.image.orders_some_threads == self.selective
        try:
            run(kernel, BLOCKS, THREADS, scripts, length, *memory)
        except KernelFault as fault:
            return fault.kind
        return None


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize(("races", "expected"), [(0, None), (1, "race")])
def test_the_sanitizer_agrees_with_vector_clocks(races, expected, selective):
    found = {seed: Program(seed, races=races, selective=selective).finding() for seed in range(300)}
    assert {seed: kind for seed, kind in found.items() if kind != expected} == {}
