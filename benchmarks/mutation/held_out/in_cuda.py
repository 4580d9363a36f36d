"""PyTorch's own CUDA kernels, from the headers in its wheel. The .cu files here only launch them."""

from pathlib import Path

import torch
import torch.nn.functional as F

import gpuemu
from benchmarks.mutation.cuda.subject import CudaSubject, Extension

_HEADERS = Path(torch.__file__).parent / "include" / "ATen" / "native" / "cuda"
_FLOATS = ("float32", "float16", "bfloat16")


def _extension(header, functions, launcher, dtypes=_FLOATS):
    return Extension(_HEADERS / header, functions, Path(__file__).with_name(launcher), dtypes)


# It keeps its running sum in the tensor's own type, so in half precision it is wrong as it stands.
_SCAN = _extension("ScanUtils.cuh", ["tensor_kernel_scan_innermost_dim_impl"], "cumsum.cu", ["float32"])
_REDUCE = _extension(
    "block_reduce.cuh",
    ["WarpReduceSum", "WarpReduceMax", "Block1D", "BlockReduceSum", "BlockReduceMax"],
    "block_reduce.cu",
)
_FOLD = _extension("im2col.cuh", ["col2im_device"], "col2im.cu")


def cumsum(x):
    x, y = x.contiguous(), x.new_empty(x.shape)
    width = x.shape[-1]
    rows = x.numel() // width
    log_lanes = (9 + (width - 1).bit_length() - (rows - 1).bit_length()) // 2
    _SCAN.launch([x, y], [rows, width, min(max(log_lanes, 4), 9)])
    return y


def block_reduce(x):
    results = [x.new_empty(len(x)) for _ in range(3)]
    _REDUCE.launch([x.contiguous(), *results], x.shape)
    return tuple(results)


def _image_size(columns, stride, dilation, padding):
    _, *window, down, across = columns.shape
    each_axis = zip((down, across), window, stride, dilation, padding, strict=True)
    return [
        (places - 1) * step + gap * (taps - 1) + 1 - 2 * pad for places, taps, step, gap, pad in each_axis
    ]


def col2im(columns, SH, SW, DH, DW, PH, PW):
    image = columns.new_empty(len(columns), *_image_size(columns, (SH, SW), (DH, DW), (PH, PW)))
    sizes = [*image.shape[1:], *columns.shape[1:3], PH, PW, SH, SW, DH, DW, *columns.shape[3:]]
    _FOLD.launch([columns.contiguous(), image], [image.numel(), *sizes])
    return image


def col2im_reference(columns, SH, SW, DH, DW, PH, PW):
    size = _image_size(columns, (SH, SW), (DH, DW), (PH, PW))
    return F.fold(columns.flatten(3).flatten(0, 2), size, columns.shape[1:3], (DH, DW), (PH, PW), (SH, SW))


_HEIGHT, _WIDTH = (f"(O{a} - 1) * S{a} + D{a} * (K{a} - 1) + 1 - 2 * P{a}" for a in "HW")
_WINDOW = {"KH": 3, "KW": 3, "DH": 1, "DW": 1, "PH": 1, "PW": 1, "SH": 1, "SW": 1}

SUBJECTS = (
    CudaSubject(
        "torch.cumsum",
        cumsum,
        gpuemu.Op("x[..., H] -> [..., H]", lambda x: x.cumsum(-1), dtypes=["float32"]),
        _SCAN,
        {"...": [256], "H": 512},
        {"...": [141], "H": 200},
    ),
    CudaSubject(
        "torch.block_reduce",
        block_reduce,
        gpuemu.Op("x[B, H] -> total[B], top[B], length[B]", lambda x: (x.sum(1), x.amax(1), x.abs().sum(1))),
        _REDUCE,
        {"B": 256, "H": 512},
        {"B": 141, "H": 200},
    ),
    CudaSubject(
        "torch.col2im",
        col2im,
        gpuemu.Op(
            "columns[C, KH, KW, OH, OW], SH: int, SW: int, DH: int, DW: int, PH: int, PW: int"
            f" -> [C, {_HEIGHT}, {_WIDTH}]",
            col2im_reference,
            dims={
                **dict.fromkeys(["KH", "KW"], range(1, 8)),
                **dict.fromkeys(["SH", "SW", "DH", "DW"], range(1, 4)),
                **dict.fromkeys(["PH", "PW"], range(1, 3)),
            },
            constraints=[f"{_HEIGHT} >= 1", f"{_WIDTH} >= 1"],
        ),
        _FOLD,
        {"C": 8, "OH": 32, "OW": 32, **_WINDOW},
        {"C": 3, "OH": 13, "OW": 20, **_WINDOW, "KW": 5, "SH": 2, "DW": 2},
    ),
)
