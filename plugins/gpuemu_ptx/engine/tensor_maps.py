"""Tensor maps, which tell TMA how to cut boxes out of a tensor. The bytes are a TensorMap of native/tensors.cpp."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from gpuemu_core.sdk.basics import Unsupported
from gpuemu_ptx.engine.layout import Element

BYTES = 128
MAX_RANK = 5
# In the order of CUtensorMapDataType, with their bytes.
_TYPES = (
    *(
        (Element.U8, 1),
        (Element.U16, 2),
        (Element.U32, 4),
        (Element.S32, 4),
        (Element.U64, 8),
        (Element.S64, 8),
    ),
    *((Element.F16, 2), (Element.F32, 4), (Element.F64, 8), (Element.BF16, 2)),
    *((Element.F32_FTZ, 4), (Element.TF32, 4), (Element.TF32_FTZ, 4)),
)
_FIRST_FLOAT = 6
_MOST_BOX_BYTES = 228 << 10  # a multiprocessor's shared memory
# The second word stays empty, since CUTLASS clears a bit of it.
_FORMAT = struct.Struct("<Q8x4Q5I5I5I5I")
# By their names in `tensormap.replace`: the offset, the type and how many there are. Sizes are stored less one.
FIELDS = {
    "global_address": (0, "b64", 1),
    "global_stride": (16, "b64", MAX_RANK - 1),
    "global_dim": (48, "b32", MAX_RANK),
    "box_dim": (68, "b32", MAX_RANK),
    "element_stride": (88, "b32", MAX_RANK),
    "rank": (108, "b32", 1),
    "elemtype": (112, "b32", 1),
    "interleave_layout": (116, "b32", 1),
    "swizzle_mode": (120, "b32", 1),
    "fill_mode": (124, "b32", 1),
}


def encode(
    address: int,
    data_type: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    *,
    swizzle: int,
    fill: int,
    element_strides: Sequence[int] | None = None,
    interleave: int = 0,
) -> bytes:
    """As cuTensorMapEncodeTiled: innermost first, and `strides` in bytes, for all axes but that one."""
    rank = len(sizes)
    steps = [1] * rank if element_strides is None else list(element_strides)
    _require(1 <= rank <= MAX_RANK, f"the rank is {rank}, and must be 1 to {MAX_RANK}")
    _require(
        (len(strides) + 1, len(box), len(steps)) == (rank,) * 3, "the lists do not have the tensor's rank"
    )
    _require(0 <= data_type < len(_TYPES), f"sm_90 has no data type {data_type}")
    _require(0 <= swizzle <= 3, f"sm_90 has no swizzle {swizzle}")
    _require(0 <= interleave <= 2, f"there is no interleave {interleave}")
    _require(fill == 0 or (fill == 1 and data_type >= _FIRST_FLOAT), "only floats can be filled with NaN")
    _require(address % 16 == 0, "the address must be a multiple of 16 bytes")
    _require(all(0 < each <= 2**32 for each in sizes), f"the sizes {list(sizes)} must be 1 to 2**32")
    _require(
        all(0 <= each < 2**40 and each % 16 == 0 for each in strides),
        f"the strides {list(strides)} must be multiples of 16 bytes, below 2**40",
    )
    _require(all(0 < each <= 256 for each in box), f"the box {list(box)} must have sizes of 1 to 256")
    _require(all(0 < each <= 8 for each in steps), f"the element strides {steps} must be 1 to 8")
    if interleave:
        _require(rank >= 3, "an interleaved tensor needs a rank of 3 or more")
        raise Unsupported("an interleaved tensor map, which the emulator cannot run")
    type, width = _TYPES[data_type]
    row = box[0] * width
    _require(row % 16 == 0, f"the box's rows have {row} bytes, which must be a multiple of 16")
    _require(not swizzle or row <= 16 << swizzle, f"the box's rows of {row} bytes are wider than the swizzle")
    elements = math.prod(size // step for size, step in zip(box, steps, strict=True))
    _require(elements * width <= _MOST_BOX_BYTES, "the box is larger than shared memory")
    return _FORMAT.pack(
        address,
        *_padded(strides, MAX_RANK - 1),
        *_padded([each - 1 for each in sizes], MAX_RANK),
        *_padded(box, MAX_RANK),
        *_padded(steps, MAX_RANK),
        *(rank - 1, type, interleave, swizzle, fill),
    )


def _padded(numbers: Sequence[int], count: int) -> list[int]:
    return [*numbers, *[0] * (count - len(numbers))]


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(f"invalid tensor map: {reason}")
