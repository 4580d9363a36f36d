"""The half that guidance may be tuned on."""

import numpy as np

import gpuemu
from benchmarks.rare_faults import faults
from benchmarks.rare_faults.faults import Fault

FAULTS = (
    Fault(
        "rmsnorm_in_pieces",
        faults.WIDTH,
        "rmsnorm",
        "the pieces that a width of 5,376 is cut into add up to 5,248",
        fix=("_squares(x_ptr + 5120, 128)", "_squares(x_ptr + 5120, 256)"),
        witness={"sizes": {"...": [2], "H": 5376}},
    ),
    Fault(
        "swiglu_graph_sizes",
        faults.TUNED,
        "swiglu",
        "the launch that is listed for 176 tokens covers only 160",
        fix=("176: (16, 10)", "176: (16, 11)"),
        witness={"sizes": {"...": [176], "H": 40}},
    ),
    Fault(
        "softmax_in_registers",
        faults.TUNED,
        "softmax",
        "the C++ dispatcher sends rows of 320 to the kernel for rows of 256",
        fix=("case 320: in_registers<scalar_t, 8>", "case 320: in_registers<scalar_t, 10>"),
        witness={"sizes": {"...": [3], "H": 320}},
    ),
    Fault(
        "sum_tall_and_narrow",
        faults.CONJUNCTION,
        "sum",
        "with 2,048 rows or more, of 41 to 48 elements, only 40 of each are read",
        fix=("32 + tl.arange(0, 8)", "32 + tl.arange(0, 16)"),
        witness={"sizes": {"...": [2100], "H": 44}},
    ),
    Fault(
        "paged_attention_bundles",
        faults.CONJUNCTION,
        "paged_attention",
        "with groups of 8, heads of 128 and a multiple of 16 pages, a partial last page is not masked",
        fix=("last = pages // 16 * 16 + pages % 16 - 1 + (pages % 16 == 0)", "last = pages - 1"),
        witness={
            "sizes": {"B": 1, "Hq": 8, "Hkv": 1, "D": 128, "S": 16, "L": 17, "P": 20},
            "inputs": {"seq_lens": np.array([250], np.int32)},
        },
    ),
    Fault(
        "logsumexp_in_chunks",
        faults.REMAINDER,
        "logsumexp",
        "a last chunk of exactly 50 is neither merged nor kept",
        fix=("elif rest > SHORTEST:", "else:"),
        witness={"sizes": {"...": [3], "H": 2050}},
    ),
    Fault(
        "rmsnorm_blocked_sum",
        faults.TRIPS,
        "rmsnorm",
        "the last group of partial sums is lost when the loop runs a multiple of 24 times",
        fix=("if blocks % GROUP != 0:", "if blocks != 0:"),
        witness={"sizes": {"...": [2], "H": 6100}},
    ),
    Fault(
        "matmul_split_k",
        faults.GRID,
        "matmul",
        "the tree that adds the splits drops one unless their number is a power of two",
        fix=(
            "partial = partial[:half] + partial[half : 2 * half]",
            "partial = torch.cat([partial[:half] + partial[half : 2 * half], partial[2 * half :]])",
        ),
        witness={"sizes": {"...": [], "M": 130, "N": 130, "K": 1024}, "dtype": "float16"},
    ),
    Fault(
        "matmul_packed_batches",
        faults.AXIS,
        "matmul",
        "a batch of 48 or more matrices with 16 < M, N ≤ 32 is packed in fours, and the odd ones are dropped",
        fix=("batch // pack", "triton.cdiv(batch, pack)"),
        witness={"sizes": {"...": [50], "M": 20, "N": 24, "K": 10}},
    ),
    Fault(
        "relu_packed_pairs",
        faults.ALIGNMENT,
        "relu",
        "in bfloat16, an even row of 512 or more that ends in 6 or 14 spare elements misplaces its last pair",
        fix=("done + (rest & 8), 1)", "done + (rest & 12), 1)"),
        witness={"sizes": {"...": [2], "H": 1030}, "dtype": "bfloat16"},
    ),
    Fault(
        "power_special_cases",
        faults.SCALAR,
        gpuemu.Op(
            "x[B, H], exponent: float -> [B, H]",
            lambda x, exponent: x**exponent,
            name="power",
            domains={"x": (0.1, 10.0), "exponent": (-3.0, 3.0)},
        ),
        "the short cut for an exponent of −2 computes 1 / x · x",
        fix=("1 / x * x", "1 / (x * x)"),
        witness={"sizes": {"B": 3, "H": 20}, "inputs": {"exponent": -2.0}},
    ),
    Fault(
        "softmax_mask_floor",
        faults.VALUES,
        "softmax",
        "logits of −10,000 or less count as masked, so a row of nothing else gives NaN",
        fix=('tl.where(x <= MASKED, -float("inf"), x)', "x"),
        witness={
            "sizes": {"...": [2], "H": 8},
            "inputs": {"x": np.arange(16, dtype=np.float32).reshape(2, 8) - 10100},
        },
    ),
    Fault(
        "capped_logits",
        faults.OVERFLOW,
        gpuemu.Op(
            "x[B, H], cap: float -> [B, H]",
            lambda x, cap: cap * (x / cap).tanh(),
            name="soft_cap",
            domains={"cap": [30.0, 50.0]},
        ),
        "tanh as expm1(2z) / (expm1(2z) + 2) is Inf / Inf past 44 times the cap",
        fix=("libdevice.expm1(2 * x / cap)", "libdevice.expm1(tl.minimum(2 * x / cap, 40.0))"),
        witness={
            "sizes": {"B": 1, "H": 3},
            "inputs": {"x": np.array([[1.0, 2400.0, -70.0]], np.float32), "cap": 50.0},
        },
    ),
    Fault(
        "bias_by_magic_division",
        faults.UNMARKED,
        gpuemu.Op("x[B, H], bias[H] -> [B, H]", lambda x, bias: x + bias, name="add_bias"),
        "division by a multiply and a shift is one too high at the ends of late rows, once index × width nears 2^36",
        fix=("row = (at * magic) >> SHIFT", "row = at // width"),
        witness={"sizes": {"B": 40, "H": 50257}},
    ),
    Fault(
        "logsumexp_empty_split",
        faults.UNMARKED,
        "logsumexp",
        "rounding the splits' length up can leave the last one empty, and it then reads the next row",
        fix=(
            "x = tl.load(x_ptr + row * width + first)",
            'x = tl.load(x_ptr + row * width + first, mask=first < width, other=-float("inf"))',
        ),
        witness={"sizes": {"...": [2], "H": 2882}},
    ),
)
