"""What the sanitizer found in Hopper's instructions, in words."""

from __future__ import annotations

from collections.abc import Callable

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_ptx.engine.layout import Illegal, Status
from gpuemu_ptx.engine.phrases import access, other_details, signed, where, who
from gpuemu_ptx.engine.scene import Scene

_ILLEGAL = {
    Illegal.BULK_SIZE: "copies {} bytes in bulk, which is no multiple of 16",
    Illegal.FOREIGN_MBARRIER: "signals an mbarrier of the block of rank {}, but copies to another block",
    Illegal.NO_TENSOR_MAP: "copies through something that is no valid tensor map",
    Illegal.TENSOR_RANK: "copies through a tensor map of rank {}, with another number of coordinates",
    Illegal.TENSOR_ADDRESS: "copies through a tensor map whose address is {} bytes past a multiple of 16",
    Illegal.TENSOR_STRIDE: "copies through a tensor map with a stride of {} bytes, which is no multiple of 16",
    Illegal.TENSOR_SIZE: "copies through a tensor map with a size of {}, which is an illegal instruction",
    Illegal.INNER_OFFSET: (
        "copies a box that starts {} bytes into a row: an offset that is no multiple of 16 is an illegal instruction"
    ),
    Illegal.NEGATIVE_STORE: "stores a box at the coordinate {}: a negative one is an illegal instruction",
}


def _illegal(scene: Scene) -> KernelFault:
    reason = Illegal(scene.words.argument_0)
    if reason is Illegal.INTERLEAVED:
        raise Unsupported(
            f"{scene.heading(scene.culprit)} uses an interleaved tensor map, which cannot be emulated"
        )
    return scene.fault("crash", _ILLEGAL[reason].format(signed(scene.words.argument_1)))


def _not_fenced(scene: Scene) -> KernelFault:
    (text, details), actor, other = access(scene), scene.culprit, scene.other
    writer = f"which {who(other, actor)} writes at {where(other, actor)}"
    return scene.fault(
        "race", f"{text}, {writer} with no fence.proxy.async between", **details, **other_details(other)
    )


def _sum_in_flight(scene: Scene) -> KernelFault:
    words = scene.words
    product = scene.actor(words.address, words.block, words.thread)
    text = f"reads an accumulator before the wgmma at {where(product, scene.culprit)} is awaited"
    return scene.fault("race", text, **other_details(product))


def _uneven_product(scene: Scene) -> KernelFault:
    text = f"gives wgmma other descriptors or another scale-d than {who(scene.other, scene.culprit)} does"
    return scene.fault("crash", text)


def _block_absent(scene: Scene) -> KernelFault:
    (text, details), rank, size = access(scene), scene.words.argument_0, scene.words.cluster_size
    why = f"but the cluster has {size} blocks" if rank >= size else "which may have exited by then"
    return scene.fault("crash", f"{text} of the block of rank {rank}, {why}", **details)


FINDINGS: dict[Status, Callable[[Scene], KernelFault]] = {
    Status.ILLEGAL: _illegal,
    Status.NOT_FENCED: _not_fenced,
    Status.SUM_IN_FLIGHT: _sum_in_flight,
    Status.UNEVEN_PRODUCT: _uneven_product,
    Status.BLOCK_ABSENT: _block_absent,
}
