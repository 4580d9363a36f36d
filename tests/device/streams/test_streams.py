"""Races between streams."""

import io

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import gpuemu
from gpuemu import KernelFault
from gpuemu_device.streams.footprints import Strided, first_shared_byte
from tests.device.kernels import scale, scale_kernel, session, swallow
from tests.device.streams import waits
from tests.device.streams.record import RECORD

DOUBLE = gpuemu.Op("x[..., H] -> [..., H]", lambda x: 2 * x)


@pytest.fixture
def emulated():
    with gpuemu.emulate(engine="ttir") as opened:
        yield opened


@pytest.mark.parametrize("name", waits.CASES)
def test_a_missing_wait_is_a_race_and_its_twin_is_right(name):
    assert RECORD["waits"][name] == [False, True]  # on a GPU, the values were wrong and right
    with gpuemu.emulate(engine="ttir") as opened:
        assert waits.run(name, False)
    assert not opened.raised
    with pytest.raises(KernelFault) as caught, gpuemu.emulate(engine="ttir"):
        waits.run(name, True)
    assert caught.value.kind == "race"


@pytest.mark.parametrize("engine", ["ptx", "auto"])
def test_each_engine_tells_the_very_bytes(engine):
    with gpuemu.emulate(engine=engine):
        assert waits.run("a_kernel_given_the_whole_tensor_writes_part", False)
        with pytest.raises(KernelFault, match="at byte 84 "):
            waits.run("a_kernel_given_the_whole_tensor_writes_part", True)


def test_a_race_names_both_accesses_and_cannot_be_swallowed():
    def racing():
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            scale_kernel[(1,)](x, x, 4, 2.0, BLOCK=16)

    with session(engine="ttir") as seen:
        swallow(racing)
    [fault], first = seen.record().findings, racing.__code__.co_firstlineno
    assert str(fault) == (
        f"scale_kernel at {__file__}:{first + 3}, on side stream 1, writes x or out, at byte 0 of its allocation, "
        f"which torch's ones at {__file__}:{first + 1}, on the default stream, writes; no wait orders the two"
    )
    assert (fault.details["line"], fault.details["other_line"]) == (first + 3, first + 1)


def test_footprints_overlap_where_their_elements_do():
    rng, memory = np.random.default_rng(0), np.arange(4096)

    def draw():
        shape, strides = rng.integers(0, 5, 3).tolist(), rng.integers(0, 12, 3).tolist()
        layout = Strided(int(rng.integers(20)), tuple(shape), tuple(strides), int(rng.choice([1, 2, 4])))
        elements = np.lib.stride_tricks.as_strided(
            memory[layout.offset :], shape, [8 * each for each in strides]
        )
        return layout, {
            at * layout.itemsize + byte for at in elements.flat for byte in range(layout.itemsize)
        }

    for _ in range(500):
        (first, ours), (second, theirs) = draw(), draw()
        assert first_shared_byte(first, second) == min(ours & theirs, default=None)


SELECTIONS = {
    "index": lambda x, at: x[:, at],
    "index_select": lambda x, at: x.index_select(-1, at),
    "gather": lambda x, at: x.gather(1, at.expand(3, 1)),
    "take": lambda x, at: x.take(at),
    "embedding": lambda x, at: torch.nn.functional.embedding(at, x.T),
    "index_put": lambda x, at: x.T.index_put_((at,), x.new_ones(())),
    "index_fill": lambda x, at: x.index_fill_(1, at - 4, 1),
    "scatter_add": lambda x, at: x.scatter_add_(1, at[None], x.new_ones(1, 1)),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_an_op_touches_only_what_its_indices_select(emulated, name):
    x, columns = torch.zeros(4, 8, device="cuda")[1:, ::2], torch.arange(4).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[0, 2].fill_(1)
    for column in (0, 1, 3):
        SELECTIONS[name](x, columns[column : column + 1])
    with pytest.raises(KernelFault, match="at byte 48 "):
        SELECTIONS[name](x, columns[2:3])


@triton.jit
def count_kernel(total):
    tl.atomic_add(total, 1)


def test_streams_may_read_together_and_add_atomically_together(emulated):
    x, total, rows = torch.ones(4, device="cuda"), torch.zeros(1, device="cuda"), torch.zeros(4).long().cuda()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            count_kernel[(3,)](total)
            total.index_add_(0, rows, scale(x))
    with pytest.raises(KernelFault, match="updates"):
        total.item()
    torch.cuda.synchronize()
    assert total.item() == 22


def test_a_launch_may_share_a_tensor_with_a_stream_that_is_created_after_it(emulated):
    x, y = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda")
    torch.cuda.synchronize()
    scale_kernel[(2,)](x, y, 20, 2.0, BLOCK=16)
    with torch.cuda.stream(torch.cuda.Stream()):
        y[20:].fill_(1)
        with pytest.raises(KernelFault, match="at byte 76 "):
            y[19:].fill_(1)


def test_a_model_with_branches_on_streams_trains_as_one_without(emulated):
    main, sides = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(2)]
    x, outcomes = torch.randn(5, 4, device="cuda"), []
    for streams in ([main, main], sides):
        torch.manual_seed(0)
        stem, *branches = layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3)).cuda()
        optimiser = torch.optim.SGD(layers.parameters(), lr=0.1)
        for _ in range(3):
            hidden, parts = stem(x).relu(), []
            for branch, stream in zip(branches, streams, strict=True):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    parts.append(branch(hidden).tanh())
            for stream in streams:
                main.wait_stream(stream)
            optimiser.zero_grad()
            (parts[0] * parts[1]).sum().backward()
            optimiser.step()
        outcomes.append(stem.weight.tolist())
    assert outcomes[0] == outcomes[1]


def test_a_new_stream_races_with_work_from_long_before(emulated):
    x, y = torch.ones(8, device="cuda"), torch.ones(3000, device="cuda")
    torch.cuda.synchronize()
    x[:4].mul_(2)
    scale(x[4:])
    for element in y:
        element.neg().add_(element)
    with torch.cuda.stream(torch.cuda.Stream()):
        x[4:].sum()
        with pytest.raises(KernelFault, match="torch's mul"):
            x.sum()


def test_a_prefetching_loop_is_right(emulated):
    side, main, total = torch.cuda.Stream(), torch.cuda.current_stream(), torch.zeros(8, device="cuda")

    def fetch(step):
        with torch.cuda.stream(side):
            return torch.full((8,), float(step)).pin_memory().cuda(non_blocking=True) * 2

    following = fetch(0)
    for step in range(1, 6):
        main.wait_stream(side)
        batch = following
        batch.record_stream(main)
        following = fetch(step)
        total += scale(batch)
    assert total.tolist() == [40] * 8


def aside(x, before, after):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    if before:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        y = scale(x)
    if after:
        main.wait_stream(side)
    return y


@pytest.mark.parametrize(
    ("before", "after", "other"), [(False, True, "the op that makes the input"), (True, False, "the caller")]
)
def test_a_campaign_holds_a_kernel_to_its_callers_stream(before, after, other):
    result = gpuemu.fuzz(
        lambda x: aside(x, before, after), DOUBLE, device="emulated", engine="ttir", iterations=4
    )
    assert {failure.kind for failure in result.failures} == {"race"}
    assert other in result.failures[0].message


def test_a_campaign_passes_a_side_stream_with_both_waits():
    result = gpuemu.fuzz(
        lambda x: aside(x, True, True), DOUBLE, device="emulated", engine="ttir", iterations=10
    )
    assert result.passed == 10


def test_a_session_leaves_no_stream_current_and_no_work_under_way():
    with gpuemu.emulate():
        side = torch.cuda.Stream()
        torch.cuda.set_stream(side)
        x, event = torch.ones(2, device="cuda"), side.record_event()
        torch.cuda.CUDAGraph().capture_begin()
    with gpuemu.emulate():
        assert torch.cuda.current_stream() == torch.cuda.default_stream() and not side.is_capturing()
        event.wait()
        assert x.tolist() == [1, 1]


def test_a_data_loader_pins_batches_in_its_thread(emulated):
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True, timeout=60)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert torch.cat([batch.cuda(non_blocking=True) for batch in batches]).tolist() == [0, 1, 2, 3]


def test_functions_imported_before_the_session_order_work():
    from torch.cuda import current_stream, default_stream, set_stream, stream, synchronize

    with gpuemu.emulate(engine="ttir"):
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(current_stream())
        with stream(side):
            assert current_stream() == side != default_stream()
            x += 1
        synchronize()
        x += 1
        set_stream(side)
        with pytest.raises(KernelFault, match="on side stream"):
            x += 1


@pytest.mark.parametrize("on_host", [False, True])
def test_saving_a_tensor_reads_it(emulated, on_host):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(4, device="cuda").to("cpu" if on_host else "cuda", non_blocking=True)
    with pytest.raises(KernelFault, match=r"torch\.save at .*test_streams"):
        torch.save({"x": x}, io.BytesIO())
    torch.cuda.synchronize()
    torch.save({"x": x}, io.BytesIO())
