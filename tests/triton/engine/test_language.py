"""Triton's language, against PyTorch or plain Python."""

import ctypes
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks import speed_kernels
from gpuemu_core.base.errors import KernelFault, Unsupported
from tests.triton.engine.direct import empty, run, view

pytestmark = pytest.mark.emulator


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("make", speed_kernels.WORKLOADS)
def test_the_benchmark_kernels(make):
    work = make(1)
    out = empty(work.output_shape, dtype=work.inputs[0].dtype)
    run(work.kernel, work.grid, *work.inputs, out, *work.scalars)
    expected = work.native(*(x.float() for x in work.inputs))
    narrow = make in (speed_kernels.matmul, speed_kernels.attention)
    assert (out - expected).abs().max() < (2e-3 if narrow else 1e-6) * expected.abs().max()
    assert view(out).buffer.defined


@triton.jit(noinline=True)
def next_term(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def collatz(starts, steps):
    n = tl.load(starts + tl.program_id(0))
    if n <= 0:
        if n < -1:
            tl.store(steps + tl.program_id(0), -2)
            return
        tl.store(steps + tl.program_id(0), -1)
        return
    count = 0
    while n != 1:
        n = next_term(n)
        count += 1
    tl.store(steps + tl.program_id(0), count)


def test_programs_diverge_through_loops_calls_and_early_returns():
    steps = empty(6, dtype=torch.int32)
    run(collatz, 6, ints(27, 0, 1, -5, 6, 97), steps)
    assert steps.tolist() == [111, -1, 0, -2, 8, 118]


@triton.jit
def fibonacci(out, n):
    i = tl.arange(0, 4)
    a, b, grid = i, i + 1, i[:, None] * 4 + i[None, :]
    for outer in range(n, 0, -2):
        for _ in range(outer % 3):
            a, b = b, a + b
        grid = tl.trans(grid) + a[:, None]
    tl.store(out + i[:, None] * 4 + i[None, :], grid)


@pytest.mark.parametrize("n", [0, 2, 11])
def test_loop_variables_are_replaced_all_at_once(n):
    a, b, grid = torch.arange(4), torch.arange(4) + 1, torch.arange(16).view(4, 4)
    for outer in range(n, 0, -2):
        for _ in range(outer % 3):
            a, b = b, a + b
        grid = grid.T + a[:, None]
    out = empty(4, 4, dtype=torch.int32)
    run(fibonacci, 1, out, n)
    assert out.tolist() == grid.tolist()


@triton.jit
def identify(out):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    tl.store(out + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, x + 10 * y + 100 * z)


def test_grids():
    out = empty(2, 3, 4, dtype=torch.int32)
    run(identify, (0, 3), out)
    assert view(out).states().all()
    run(identify, [4, 3, 2], out)
    assert out.tolist() == [[[x + 10 * y + 100 * z for x in range(4)] for y in range(3)] for z in range(2)]
    with pytest.raises(RuntimeError, match="invalid argument"):
        run(identify, (1, 65536), out)


@triton.jit
def compose(gain_a, bias_a, gain_b, bias_b):
    return gain_a * gain_b, bias_a * gain_b + bias_b


@triton.jit
def recurrence(gains, biases, out, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    at = tl.arange(0, 256).reshape(4, 8, 8)
    _, state = tl.associative_scan((tl.load(gains + at), tl.load(biases + at)), AXIS, compose, REVERSE)
    tl.store(out + at, state)


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True), (2, False)])
def test_a_scan_that_does_not_commute(axis, reverse):
    gains, biases = torch.randint(-2, 3, (2, 4, 8, 8), dtype=torch.int32)
    out, expected, state = empty(4, 8, 8, dtype=torch.int32), torch.zeros_like(gains), 0
    run(recurrence, 1, gains, biases, out, axis, reverse)
    for step in sorted(range(out.shape[axis]), reverse=reverse):
        state = state * gains.select(axis, step) + biases.select(axis, step)
        expected.select(axis, step).copy_(state)
    assert torch.equal(out, expected)


@triton.jit
def larger_in_size(a, b):
    if tl.abs(a) > tl.abs(b):  # noqa: SIM108
        result = a
    else:
        result = b
    return result


@triton.jit
def reductions(x, out, SHAPE: tl.constexpr, AXIS: tl.constexpr):
    block = tl.load(x + tl.arange(0, SHAPE[0] * SHAPE[1] * SHAPE[2])).reshape(SHAPE)
    results = tl.join(tl.sum(block, AXIS), tl.reduce(block, AXIS, larger_in_size))
    tl.store(out + tl.arange(0, results.numel), results.reshape(results.numel))


@pytest.mark.parametrize("shape", [(2, 2, 2), (4, 32, 2), (2, 4, 64), (8, 1, 16)])
@pytest.mark.parametrize("axis", range(3))
def test_built_in_and_custom_reductions(shape, axis):
    x = (torch.randperm(shape[0] * shape[1] * shape[2]) * (torch.randint(2, shape).flatten() * 2 - 1)).view(
        shape
    )
    expected = torch.stack(
        [x.sum(axis), x.gather(axis, x.abs().argmax(axis, keepdim=True)).squeeze(axis)], -1
    )
    out = empty(expected.shape, dtype=torch.int64)
    run(reductions, 1, x, out, shape, axis)
    assert torch.equal(out, expected)


@triton.jit
def rearrange(x, out):
    block = tl.load(x + tl.arange(0, 128)).reshape(4, 16, 2)
    even, odd = tl.split(block)
    mixed = tl.permute(tl.join(odd, even * 2) + tl.arange(0, 4)[:, None, None], (2, 0, 1))
    tl.store(out + tl.arange(0, 128), tl.ravel(mixed))
    tl.store(
        out + 128 + tl.arange(0, 256), tl.sort(tl.cat(tl.ravel(block), tl.ravel(mixed), can_reorder=True))
    )


@pytest.mark.filterwarnings("ignore:tl.cat")
def test_split_join_permute_cat_and_sort():
    x, out = torch.randn(4, 16, 2), empty(384)
    run(rearrange, 1, x, out, enable_fp_fusion=False)
    mixed = (torch.stack([x[..., 1], x[..., 0] * 2], -1) + torch.arange(4)[:, None, None]).permute(2, 0, 1)
    assert torch.equal(out, torch.cat([mixed.flatten(), torch.cat([x.flatten(), mixed.flatten()]).sort()[0]]))


@triton.jit
def batched(a, b, out, N: tl.constexpr):
    at = tl.arange(0, 2)[:, None, None] * N * N + tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at).permute(0, 2, 1), input_precision="ieee"))


@pytest.mark.parametrize(("n", "dtype"), [(16, torch.float32), (128, torch.float32), (32, torch.float64)])
def test_batched_dot(n, dtype):
    a, b = torch.randint(-9, 9, (2, 2, n, n)).to(dtype)
    out = empty(2, n, n, dtype=dtype)
    run(batched, 1, a, b, out, n)
    assert torch.equal(out, a @ b.mT)


@triton.jit
def sign_and_size(x):
    if x < 0:
        return -1, -x
    return 1, x


@triton.jit
def twice_each(a, b, c, d):
    return a * 2, b * 2, c, d


@triton.jit
def euclid(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@triton.jit
def mapped(x, out):
    i = tl.arange(0, 256)
    signs, sizes = tl.map_elementwise(sign_and_size, tl.load(x + i))
    doubled, signs = tl.map_elementwise(twice_each, sizes, signs, pack=2)
    tl.store(out + i, signs * tl.map_elementwise(euclid, doubled, i))


def test_map_elementwise_may_branch_and_loop():
    x, out = torch.randint(-99, 99, (256,), dtype=torch.int32), empty(256, dtype=torch.int32)
    run(mapped, 1, x, out)
    assert torch.equal(out, torch.where(x < 0, -1, 1) * torch.gcd(2 * x.long(), torch.arange(256)))


@triton.jit
def copy(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_copy_keeps_every_bit_pattern(dtype, exact):
    x = torch.arange(1 << 16).to(torch.int16).view(dtype)
    out = torch.empty_like(x)
    run(copy, 1, x, out, len(x), exact=exact)
    numbers = ~x.float().isnan() | (not exact)
    assert torch.equal(
        out.view(torch.uint8).view(len(x), -1)[numbers], x.view(torch.uint8).view(len(x), -1)[numbers]
    )


@triton.jit
def mixed_arguments(pair, flag, big, scale, absent, out):
    if absent is None:
        value = tl.load(pair[0]) * pair[1][0] * scale + (big >> 40) + tl.load(pair[1][1]).to(tl.float32)
        tl.store(out, tl.where(flag, value, 0))


def test_tuples_booleans_and_wide_integers_as_arguments():
    out = empty(1)
    run(mixed_arguments, 1, (torch.tensor([2.0]), (-3, torch.tensor([True]))), True, 5 << 40, 0.5, None, out)
    assert out.item() == 3


@triton.jit
def scale_each(table, lengths):
    tensor = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    i = tl.arange(0, 8)
    inside = i < tl.load(lengths + tl.program_id(0))
    tl.store(tensor + i, tl.load(tensor + i, mask=inside) * 2, mask=inside)


def test_pointer_tables_are_followed_and_checked():
    tensors = [torch.ones(3), torch.ones(8), torch.ones(5)]
    buffers = [view(tensor).buffer for tensor in tensors]
    table = torch.tensor([tensor.data_ptr() for tensor in tensors])
    result = run(scale_each, 3, table, ints(3, 8, 5))
    assert all((tensor == 2).all() for tensor in tensors)
    assert set(result.written) == set(buffers)
    with pytest.raises(KernelFault, match=r"\*\w+ at offset 3, which is outside its allocation"):
        run(scale_each, 3, table, ints(4, 8, 5))
    with pytest.raises(KernelFault, match="address 0x1000, which is in no tensor"):
        run(scale_each, 1, torch.tensor([0x1000]), ints(1))


@triton.jit
def through_descriptors(source, out, rows, columns):
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [16, 16])
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 16]
    block = source.load([corner[0] - 1, corner[1]])
    target.store(corner, block)


@pytest.mark.parametrize("padding", ["zero", "nan"])
def test_tensor_descriptors_pad_and_clip(padding):
    x, out = torch.randn(20, 24), empty(20, 24)
    run(through_descriptors, (2, 2), TensorDescriptor.from_tensor(x, [16, 16], padding), out, 20, 24)
    assert torch.equal(out[1:], x[:-1])
    assert (out[0] == 0 if padding == "zero" else out[0].isnan()).all()


@triton.jit
def add_tiles(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 16], [16, 1], [8, 16])
    target = tl.make_tensor_descriptor(out, [8, 16], [16, 1], [8, 16])
    target.atomic_add([0, 0], source.load([tl.program_id(0) * 8, 0]))


def test_a_descriptor_reduces_atomically():
    x, out = torch.randint(9, (24, 16)).float(), torch.zeros(8, 16)
    run(add_tiles, 3, x, out, 24)
    assert torch.equal(out, x.view(3, 8, 16).sum(0))


@triton.jit
def through_block_pointers(x, out, rows, columns):
    source = tl.make_block_ptr(x, (columns, rows), (1, columns), (0, 0), (32, 16), (0, 1))
    total = tl.zeros((32, 16), tl.float32)
    for _ in range(0, rows, 16):
        total += tl.load(source, boundary_check=(0, 1), padding_option="zero")
        source = tl.advance(source, (0, 16))
    tl.store(
        tl.make_block_ptr(out, (columns,), (1,), (0,), (32,), (0,)), tl.sum(total, 1), boundary_check=(0,)
    )


def test_block_pointers_run_where_triton_has_them():
    x, out = torch.randint(9, (37, 20)).float(), empty(20)
    try:
        run(through_block_pointers, 1, x, out, 37, 20)
    except (AttributeError, triton.CompilationError):
        assert not triton.__version__.startswith(("3.6", "3.7"))
    else:
        assert torch.equal(out, x.sum(0))


@triton.jit
def chatty(x):
    values = tl.load(x + tl.arange(0, 2))
    tl.device_print("x", values)
    tl.device_assert(values > 0, 'x must be "positive"')


def test_device_print_and_device_assert(capsys):
    run(chatty, 1, torch.tensor([1.5, -2.0]))
    assert (
        capsys.readouterr().out == "pid (0, 0, 0) idx (0) x: 1.500000\npid (0, 0, 0) idx (1) x: -2.000000\n"
    )
    run(chatty, 1, torch.tensor([1.5, 2.0]), debug=True)
    with pytest.raises(KernelFault) as caught:
        run(chatty, 1, torch.tensor([1.5, -2.0]), debug=True)
    assert (caught.value.kind, caught.value.details["assertion"]) == ("crash", 'x must be "positive"')


@triton.jit
def assembly(x, TEXT: tl.constexpr):
    tl.store(x, 5.0)
    tl.store(x, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(x)], tl.float32, True, 1))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "shfl.sync.bfly.b32"),
        ("mov.u32 $0, %smid;", "%smid"),
        ("add.rz.f32 $0, $1, $1;", "add.rz.f32"),
        ("add.f32 $0, $1;", "add.f32"),
    ],
)
def test_other_ptx_is_refused_by_name_before_anything_runs(text, named):
    x = torch.zeros(1)
    with pytest.raises(Unsupported, match=rf"{named}.* in assembly at .*test_language.py:\d+"):
        run(assembly, 1, x, text)
    assert x.item() == 0


@triton.jit
def gives_back(x):
    return tl.load(x)


def test_a_kernel_cannot_return_a_value():
    with pytest.raises(Unsupported, match="returns a value"):
        run(gives_back, 1, torch.zeros(1))


@triton.jit
def powers(x, natural, binary):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(natural + at, tl.exp(tl.load(x + at)))
    tl.store(binary + at, tl.exp2(tl.load(x + at)))


def test_float64_powers_are_within_an_ulp_of_the_c_librarys_over_the_whole_range():
    edges = [0, -0.0, 1e-320, 709.78, 709.79, -745.1, -745.2, 1023.99, 1024, -1074, -1075.1, 1e300, -1e300]
    x = torch.cat([(torch.rand(2**13, dtype=torch.float64) - 0.5) * span for span in (1e-6, 4, 2300)])
    x[:16] = torch.tensor([*edges, math.inf, -math.inf, math.nan], dtype=torch.float64)
    found = [empty(len(x), dtype=torch.float64) for _ in range(2)]
    run(powers, (len(x) // 64,), x, *found)
    for values, name in zip(found, ("exp", "exp2"), strict=True):
        function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)((name, ctypes.CDLL(None)))
        wanted = torch.tensor([function(each) for each in x.tolist()], dtype=torch.float64)
        assert values.isnan().equal(wanted.isnan()) and values.isinf().equal(wanted.isinf())
        assert (values.view(torch.int64) - wanted.view(torch.int64))[wanted.isfinite()].abs().max() <= 1


@triton.jit
def add_from(x, total, start, count):
    at = tl.arange(0, 32)
    tl.atomic_add(total + start + at, tl.load(x + at), mask=(at < count) & (at != 3), sem="relaxed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_consecutive_atomics_update_only_their_lanes_and_stay_inside_the_view(dtype):
    x, whole = torch.arange(32).to(dtype), torch.ones(64, dtype=dtype)
    run(add_from, (2,), x, whole[:22], 2, 20)
    assert whole.tolist() == [1, 1, *(1 + 2 * at * (at != 3) for at in range(20)), *[1] * 42]
    with pytest.raises(KernelFault) as found:
        run(add_from, (1,), x, whole[:22], 2, 21)
    assert (found.value.kind, found.value.details["offset"]) == ("out_of_bounds", 22)
