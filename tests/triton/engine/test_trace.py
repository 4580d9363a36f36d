"""A traced launch gives the same results, and each step's lanes are those that its value came from."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from gpuemu_core.causes.memory import Memories
from gpuemu_core.causes.slices import Slice
from gpuemu_core.causes.storing import last_store
from gpuemu_core.model.trace import NONE, Trace
from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import require_session

pytestmark = pytest.mark.emulator


@triton.jit(noinline=True)
def halved(value):
    if value > 100:
        return value
    return value * 0.5


@triton.jit
def everything(x, y, n):
    if tl.program_id(0) == 1:
        return
    line = tl.arange(0, 16)
    at = line[:, None] * 16 + line[None, :]
    tile = tl.load(x + at, at < n, other=3.0)
    left, right = tl.split(tl.reshape(tile, (16, 8, 2)))
    mixed = tl.trans(tl.reshape(tl.join(right, left), (16, 16)))
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(n // 100):
        total = tl.dot(mixed, tile, total, input_precision="ieee")
    rounds = 0
    while rounds < n // 80:
        total = tl.where(
            line[None, :] > rounds, tl.cumsum(total, 0, reverse=True), tl.cumsum(total, 1) * 0.25
        )
        rounds += 1
    if n > 5:
        total += tl.max(tile, 1)[:, None] + halved(tl.sum(tile))
    tl.atomic_add(y + at, tl.gather(total, (at * 7) % 16, 1))


def run(trace):
    with require_session(SessionRequest(engine="ttir", trace=trace)) as session:
        x = torch.randn(256, generator=torch.Generator().manual_seed(0)).cuda()
        y = torch.ones(256, device="cuda")
        everything[(3,)](x, y, 250)
        y = (y.view(16, 16).t() * x[:16]).sum(1)
        return y.cpu(), session.traced("y", y)


def test_each_value_follows_from_the_lanes_that_its_step_names():
    result, tensor = run(trace := Trace(1 << 26, whole=8))
    assert torch.equal(result, run(None)[0])
    memories, checked = Memories(trace), set()
    found = Slice(memories, *last_store(memories, tensor, (5,)))
    assert found.start.values == result[5].item() and not found.hidden
    for node in found.nodes:
        instruction, sources = node.step.instruction, node.sources()
        taken = [np.where(each.lanes == NONE, 0, each.step.values[each.lanes]) for each in sources]
        assert all(each.step.time < node.step.time for each in node.edges)
        if "float" not in instruction.dtype or not taken or any(each.is_memory for each in sources):
            continue
        if instruction.action == "product":
            expected = (taken[0] * taken[1]).sum(1) + taken[2][:, 0]
        elif instruction.action == "extreme":
            expected = taken[0].max(1)
        elif instruction.action in ("move", "select", "sum", "store") or instruction.word == "+":
            expected = sum(each.sum(1) for each in taken)
        elif instruction.word in ("*", "mul"):
            expected = np.prod(taken, axis=0)[:, 0]
        else:
            continue
        np.testing.assert_allclose(node.values, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
        checked.add(instruction.word)
    wanted = {"split", "join", "trans", "reshape", "gather", "broadcast", "dot", "sum", "max", "where", "mul"}
    assert checked >= wanted | {"for", "while", "if", "call"}
    updates = [node.step.program for node in found.nodes if node.step.instruction.action == "atomic"]
    assert updates == [(2, 0, 0), (0, 0, 0)]


@triton.jit
def sum_of_sums(x, y):
    tl.store(y, tl.sum(tl.cumsum(tl.load(x + tl.arange(0, 32768)), 0)))


def test_a_chain_ends_where_its_lanes_would_take_gigabytes():
    with require_session(SessionRequest(engine="ttir", trace=(trace := Trace(1 << 26, whole=1)))) as session:
        sum_of_sums[(1,)](torch.ones(32768, device="cuda"), y := torch.empty(1, device="cuda"))
        tensor = session.traced("y", y)
    memories = Memories(trace)
    found = Slice(memories, *last_store(memories, tensor, (0,)))
    assert found.is_cut and "load" not in [node.step.instruction.action for node in found.nodes]
