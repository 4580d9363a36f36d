"""What is still known of a buffer after a launch of which only some blocks ran."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuemu_device.buffers import TAINTED, UNWRITTEN, Buffer, lazy_zeros


def keep_only_stored(
    buffer: Buffer, granule: int, stored: Iterable[tuple[int, np.ndarray]], share: float
) -> None:
    """A block that did not run may store anywhere else, but a store to these would be a race.

    `stored` comes in pieces: a first granule, and whether it and each that follows was stored.
    `share` of the blocks ran.
    """
    lane = np.dtype(f"u{min(granule, 8)}")
    lanes, spread = buffer.nbytes // lane.itemsize, granule // lane.itemsize
    states = lazy_zeros(buffer.nbytes, sparse=True)
    flip = np.full(lane.itemsize, buffer.fill ^ TAINTED, np.uint8).view(lane)[0]
    new, old = (np.frombuffer(each.data, lane, lanes) for each in (states, buffer.need_states()))
    count = 0
    for first, flags in stored:
        count += int(np.count_nonzero(flags))
        where = np.repeat(flags.view(bool), spread)[: lanes - first * spread]
        part = slice(first * spread, first * spread + len(where))
        np.bitwise_xor(old[part], flip, out=new[part], where=where)
    buffer.projected = count * granule / share if count and buffer.fill == UNWRITTEN else None
    buffer.states, buffer.fill = states, TAINTED
