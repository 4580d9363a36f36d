"""The special registers, such as %tid.x."""

from __future__ import annotations

import operator
from collections.abc import Callable

from gpuemu_device.llvm.builder import Val
from gpuemu_ptx.engine import layout
from gpuemu_ptx.engine.emitter import Emitter, field
from gpuemu_ptx.engine.image import RESERVED, RESERVED_STARTS
from gpuemu_ptx.engine.layout import WARP

Special = Callable[[Emitter], Val]
_TIME_A_LOOK = 1 << 10  # cycles or nanoseconds. Time passes only when a thread looks, or sleeps.
_WARPS_A_MULTIPROCESSOR = 64


def _thread(name: str) -> Special:
    return lambda emitter: emitter.of_thread(name).load("i64")


def _block(name: str) -> Special:
    return lambda emitter: field(emitter.of_thread("block").load("i64"), layout.Block, name).load("i64")


def _launch(name: str) -> Special:
    return lambda emitter: emitter.of_launch(name).load("i64")


def _fixed(number: int) -> Special:
    return lambda emitter: emitter.fn.word(number)


def _by_cluster(blocks: Special, divide: Callable[[Val, Val], Val], axis: str) -> Special:
    return lambda emitter: divide(blocks(emitter), _launch(f"cluster_{axis}")(emitter))


def _lane(emitter: Emitter) -> Val:
    return _thread("index")(emitter) % WARP


def _lanes_below(emitter: Emitter, more: int = 0) -> Val:
    return (emitter.fn.word(1) << _lane(emitter) + more) - 1


def _reserved(emitter: Emitter) -> Val:
    image = emitter.unit.image
    return (_block("rank")(emitter) << image.rank_shift) + image.shared_start(RESERVED)


def pass_time(emitter: Emitter, amount: Val | int = _TIME_A_LOOK) -> Val:
    now = _launch("time")(emitter) + amount
    emitter.of_launch("time").store(now)
    return now


SPECIALS: dict[str, Special] = {
    **{f"%tid.{axis}": _thread(axis) for axis in "xyz"},
    **{f"%ntid.{axis}": _launch(f"block_{axis}") for axis in "xyz"},
    **{f"%ctaid.{axis}": _block(axis) for axis in "xyz"},
    **{f"%nctaid.{axis}": _launch(f"grid_{axis}") for axis in "xyz"},
    **{f"%clusterid.{axis}": _by_cluster(_block(axis), operator.floordiv, axis) for axis in "xyz"},
    **{
        f"%nclusterid.{axis}": _by_cluster(_launch(f"grid_{axis}"), operator.floordiv, axis) for axis in "xyz"
    },
    **{f"%cluster_ctaid.{axis}": _by_cluster(_block(axis), operator.mod, axis) for axis in "xyz"},
    **{f"%cluster_nctaid.{axis}": _launch(f"cluster_{axis}") for axis in "xyz"},
    "%cluster_ctarank": _block("rank"),
    "%cluster_nctarank": _launch("cluster_size"),
    "%is_explicit_cluster": _launch("is_explicit_cluster"),
    "%laneid": _lane,
    "%warpid": lambda emitter: _thread("index")(emitter) // WARP,
    "%nwarpid": _fixed(_WARPS_A_MULTIPROCESSOR),
    "%smid": lambda emitter: _block("number")(emitter) % _launch("multiprocessors")(emitter),
    "%nsmid": _launch("multiprocessors"),
    "%gridid": _fixed(1),
    "%lanemask_eq": lambda emitter: _lanes_below(emitter) + 1,
    "%lanemask_lt": _lanes_below,
    "%lanemask_le": lambda emitter: _lanes_below(emitter, 1),
    "%lanemask_ge": lambda emitter: ~_lanes_below(emitter),
    "%lanemask_gt": lambda emitter: ~_lanes_below(emitter, 1),
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), pass_time),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda emitter: pass_time(emitter) >> 32),
    # Where cooperative groups keep the grid's barrier.
    "%envreg1": lambda emitter: _launch("workspace")(emitter) >> 32,
    "%envreg2": _launch("workspace"),
    **dict.fromkeys(RESERVED_STARTS, _reserved),
    "%dynamic_smem_size": _launch("dynamic_bytes"),
    "%total_smem_size": lambda emitter: _launch("dynamic_bytes")(emitter) + emitter.unit.image.static_shared,
}
