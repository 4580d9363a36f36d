"""The half that is set aside: nothing in gpuemu may be tuned on it."""

import numpy as np

import gpuemu
from benchmarks.rare_faults import faults
from benchmarks.rare_faults.faults import Fault

FAULTS = (
    Fault(
        "layernorm_known_widths",
        faults.WIDTH,
        "layernorm",
        "the widths that skip masks include 1,600, which is not a whole number of blocks",
        fix=("1280, 1600, 2048", "1280, 2048"),
        witness={"sizes": {"...": [3], "H": 1600}},
    ),
    Fault(
        "matmul_tuned_shapes",
        faults.TUNED,
        "matmul",
        "one tuned entry, for N = 960 and K = 576, has a block that does not divide K",
        fix=("(960, 576): (64, 128)", "(960, 576): (64, 64)"),
        witness={"sizes": {"...": [], "M": 5, "N": 960, "K": 576}, "dtype": "float16"},
    ),
    Fault(
        "sum_unrolled_by_five",
        faults.TUNED,
        "sum",
        "the unrolled loop for multiples of 160 reads its fourth element twice",
        fix=("e = x[i + 3 * 32]", "e = x[i + 4 * 32]"),
        witness={"sizes": {"...": [3], "H": 480}},
    ),
    Fault(
        "matmul_skinny",
        faults.CONJUNCTION,
        "matmul",
        "the path for M ≤ 4, K ≥ 256 and N a multiple of 96 writes every row over the first",
        fix=(
            "tl.store(c_ptr + columns, tl.sum(sums, 0))",
            "tl.store(c_ptr + row * n + columns, tl.sum(sums, 0))",
        ),
        witness={"sizes": {"...": [], "M": 3, "N": 192, "K": 300}},
    ),
    Fault(
        "matmul_fused_qkv",
        faults.CONJUNCTION,
        "matmul",
        "where N = 3K and K is a multiple of 32, the third projection uses the second's weights",
        fix=("v += tl.dot(a, tl.load(weights + k))", "v += tl.dot(a, tl.load(weights + 2 * k))"),
        witness={"sizes": {"...": [], "M": 20, "N": 288, "K": 96}, "dtype": "float16"},
    ),
    Fault(
        "sum_stepped_tail",
        faults.REMAINDER,
        "sum",
        "a remainder of exactly 384 after whole blocks of 512 loses 128 elements",
        fix=("if rest > 384:", "if rest >= 384:"),
        witness={"sizes": {"...": [3], "H": 896}},
    ),
    Fault(
        "matmul_peeled_loop",
        faults.TRIPS,
        "matmul",
        "with exactly 11 tiles along K, the prologue and the epilogue both take the sixth",
        fix=("if tiles < 2 * STAGES - 1:", "if tiles < 2 * STAGES:"),
        witness={"sizes": {"...": [], "M": 9, "N": 20, "K": 340}},
    ),
    Fault(
        "softmax_persistent",
        faults.GRID,
        "softmax",
        "the last wave is skipped when the rows are a multiple of the GPU's 132 processors",
        fix=("last_wave = rows % programs", "last_wave = (rows - 1) % programs + 1"),
        witness={"sizes": {"...": [264], "H": 20}},
    ),
    Fault(
        "rmsnorm_per_head",
        faults.AXIS,
        "rmsnorm",
        "for [batch, tokens, heads, features], the batch stride is that of a square",
        fix=("tokens * tokens * width", "tokens * heads * width"),
        witness={"sizes": {"...": [2, 3, 5], "H": 32}},
    ),
    Fault(
        "gate_vectorised",
        faults.ALIGNMENT,
        "silu_and_mul",
        "16-byte loads go by the whole row's size, so a long half-precision row's second half can be misaligned",
        fix=(
            "2 * width * sizeof(scalar_t) % 16 == 0 && width % 4 == 0",
            "width * sizeof(scalar_t) % 16 == 0",
        ),
        witness={"sizes": {"...": [2], "H": 3420}, "dtype": "bfloat16"},
    ),
    Fault(
        "roll_by_whole_blocks",
        faults.SCALAR,
        gpuemu.Op(
            "x[B, H], shift: int -> [B, H]",
            lambda x, shift: x.roll(shift, 1),
            name="roll",
            domains={"shift": range(1, 4096)},
        ),
        "a shift that is a multiple of 512 moves whole blocks, though the row ends in a partial one",
        fix=("shift % BLOCK == 0", "shift % BLOCK == 0 and width % BLOCK == 0"),
        witness={"sizes": {"B": 2, "H": 1300}, "inputs": {"shift": 512}},
    ),
    Fault(
        "tanh_piecewise",
        faults.VALUES,
        "tanh",
        "a magnitude of exactly 0.55 belongs to neither piece, and is passed through as a NaN would be",
        fix=("size > 0.55", "size >= 0.55"),
        witness={"sizes": {"...": [1], "H": 3}, "inputs": {"x": np.array([[0.1, 0.55, 2.0]], np.float32)}},
    ),
    Fault(
        "quantise_through_int16",
        faults.OVERFLOW,
        gpuemu.Op(
            "x[B, H], step: float -> [B, H]: int8",
            lambda x, step: np.clip(np.rint(x / step), -127, 127).astype(np.int8),
            name="quantise",
            domains={"step": [0.0625, 0.125, 0.25]},
        ),
        "levels are narrowed to 16 bits before the clamp, and wrap past 32,767 steps",
        fix=("levels.astype(np.int32).astype(np.int16)", "levels"),
        witness={
            "sizes": {"B": 1, "H": 3},
            "inputs": {"x": np.array([[1.0, 5000.0, -70.0]], np.float32), "step": 0.125},
        },
    ),
    Fault(
        "softmax_scattered_rows",
        faults.UNMARKED,
        "softmax",
        "programs step through the rows by 389, which is no permutation if that divides their number",
        fix=("tl.program_id(0).to(tl.int64) * SCATTER % tl.num_programs(0)", "tl.program_id(0).to(tl.int64)"),
        witness={"sizes": {"...": [778], "H": 12}},
    ),
    Fault(
        "positions_by_guessed_layout",
        faults.UNMARKED,
        gpuemu.Op(
            "x[B, S, H, D], table[S, D] -> [B, S, H, D]",
            lambda x, table: x + table[:, None],
            name="add_positions",
            dims={"B": range(1, 5), "H": [20, 28, 40, 56], "D": [32, 64]},
        ),
        "the layout is guessed from the sizes, wrongly when there are as many tokens as heads",
        fix=("x.shape[2] == len(table)", "x.shape[1] != len(table)"),
        witness={"sizes": {"B": 1, "S": 28, "H": 28, "D": 32}},
    ),
)
