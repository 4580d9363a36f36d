"""The conformance suite for older GPUs and other compile options. An H100 runs PTX that was made for them.

python -m tests.triton.engine.conformance.targets [FILE]
"""

import json
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from tests.triton.engine.conformance import harness
from tests.triton.engine.conformance.cases import ALL, CASES, HALVES, TINY, WIDE, Case

RECORD = Path(__file__).with_name("targets.npz")
# A compute capability, and compile options.
TARGETS = {
    "sm_90": (90, {}),
    "sm_89": (89, {}),
    "sm_80": (80, {}),
    "sm_75": (75, {}),
    "subnormals": (90, {"enable_reflect_ftz": False}),
}


def _tiny(expressions, **fields):
    """`x` is subnormal in about half of its elements. Unfused, or ptxas would merge the scaling into what follows."""
    setup = "x = x * 0.5 * 2.0**-126"
    return [Case(text, values="moderate", setup=setup, fuses=False, **fields) for text in expressions]


def _calls(names, arguments="x"):
    return [f"libdevice.{name}({arguments})" for name in names.split()]


_FP8_DOT = (
    "tl.dot(tl.broadcast_to(X[None], 16, 16, 16).reshape(64, 64), "
    "Y.reshape(1, 256).broadcast_to(16, 256).reshape(64, 64){}).reshape(16, 256).max(0)"
)
OWN_CASES = [
    *(Case("tl.clamp(x, -2.0, 2.0)", dtype) for dtype in ("float64", *HALVES)),
    *(Case(f"tl.clamp(x, -1.0, 3.0, {ALL})", dtype) for dtype in ("float32", "float16")),
    Case("tl.clamp(x, -y, y)", setup="y = tl.where(y == y, tl.abs(y), 1.0) + 0.5"),
    *(Case(f"tl.maximum(x, y, {ALL})", dtype) for dtype in ("float32", *HALVES)),
    *(Case("x - y", dtype) for dtype in HALVES),
    Case("x.to(tl.float8e5)", "float32", "float8_e5m2", "moderate", setup="x = x * 2.0**-14"),
    Case("x.to(tl.float8e5)", "bfloat16", "float8_e5m2", "moderate", setup="x = (x * 2.0**-14).to(x.dtype)"),
    Case("x.to(tl.float8e4nv, fp_downcast_rounding='rtne')", "float32", "float8_e4m3fn", "moderate"),
    Case("x.to(tl.bfloat16)", "int8", "bfloat16"),
    *_tiny(["tl.floor(x)", "tl.ceil(x)", "tl.sqrt_rn(x)", "tl.div_rn(x, y)", "tl.abs(x)", "x * y"]),
    *_tiny(["tl.maximum(x, 0.0)", "tl.fma(x, y, x)"]),
    *_tiny(["tl.sqrt(x)", "tl.rsqrt(x)", "tl.log(x)", "tl.log2(x)", "tl.sin(x)", "tl.erf(x)", "x / y"], ulps=2),
    *_tiny(_calls("floor ceil trunc rint abs saturatef sqrt_rn sqrt_ru rcp_rn")),
    *_tiny(_calls("add_rn add_rz sub_rn mul_rn mul_ru div_rn copysign fmod", "x, y")),
    *_tiny([*_calls("add_rn sub_rd nextafter", "x, x * -0.75"), *_calls("fma fma_rn fma_rz", "x, y, x")]),
    *_tiny(_calls("fdim", "x, x * -0.75"), before=(3, 9)),
    *_tiny(_calls("ilogb float2int_ru float2int_rd"), result="int32"),
    *_tiny(_calls("sqrt rsqrt log log2 tanh expm1 log1p"), ulps=3),
    *_tiny(_calls("fast_dividef", "x, y"), ulps=2),
    *(
        Case(text, values="moderate", ulps=3)
        for text in ("tl.exp2(x - 130)", *_calls("exp2", "x - 130"), *_calls("exp fast_expf", "x * 0.5 - 90"))
    ),
    Case("tl.exp(x * 0.5 - 90)", values="moderate", ulps=2, absolute=TINY),
    *(
        Case(f"tl.dot(X, Y, input_precision='{mode}')", values="finite", of_largest=2.0**-20)
        for mode in ("tf32", "bf16x6")
    ),
    Case("tl.dot(X, Y, Z, out_dtype=tl.float16)", "float16", values="finite", of_largest=2.0**-9),
    *(
        Case(_FP8_DOT.format(limit), "float8_e5m2", "float32", values="finite", of_largest=2.0**-12)
        for limit in ("", ", max_num_imprecise_acc=0", ", max_num_imprecise_acc=32")
    ),
    Case("tl.dot(X, Y, out_dtype=tl.float16)", "float8_e5m2", "float16", "finite", of_largest=2.0**-9, setup=WIDE),
]  # fmt: skip

# Which of all cases bear on each target.
_SENSITIVE = {
    "sm_89": "float8|clamp",
    "sm_80": "float8e5|^float8_e5m2|clamp|dot|^bfloat16|PropagateNan",
    "sm_75": "float8e5|clamp|dot|^bfloat16|PropagateNan",
    "subnormals": "2.0..-126|- 130|- 90",
}
PAIRS = [("sm_90", case) for case in OWN_CASES] + [
    (name, case)
    for name, pattern in _SENSITIVE.items()
    for case in (*CASES, *OWN_CASES)
    if re.search(pattern, case.name)
]


def on_gpu(name, case):
    """The case's output, if it compiles for the target."""
    (capability, options), make_cubin = TARGETS[name], CUDABackend.make_cubin
    tensors, target = [tensor.cuda() for tensor in harness.arguments(case)], GPUTarget("cuda", capability, 32)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(triton.runtime.driver.active, "get_current_target", return_value=target),
        mock.patch.object(CUDABackend, "make_cubin", lambda *given: make_cubin(*given[:-1], 90)),
    ):
        try:
            harness.kernel(case, folder)[(1,)](*tensors, enable_fp_fusion=case.fuses, **options)
        except (triton.TritonError, RuntimeError):
            return None
    return tensors[-1].cpu().view(torch.uint8).numpy()


def main(path):
    # Triton 3.6 chooses its fp8 casts once, for the first target in a process, so each has its own processes.
    pools = {name: ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) for name in TARGETS}
    running = {f"{name} {case.name}": pools[name].submit(on_gpu, name, case) for name, case in PAIRS}
    outputs = {name: future.result() for name, future in running.items()}
    refused = [name for name, output in outputs.items() if output is None]
    outputs = {name: output for name, output in outputs.items() if output is not None}
    about = {
        "format": harness.FORMAT,
        "gpu": torch.cuda.get_device_name(),
        "triton": triton.__version__,
        "command": "python -m tests.triton.engine.conformance.targets",
        "sizes": {name: len(output) for name, output in outputs.items()},
    }
    np.savez_compressed(
        path, about=json.dumps(about).encode(), outputs=np.concatenate(list(outputs.values()))
    )
    print(f"recorded {len(outputs)} results on {about['gpu']}; these do not compile:", *refused, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else RECORD)
