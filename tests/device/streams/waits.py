"""Each case leaves out a wait if `fault`, and says whether its values came out right.

`_sleep` holds a stream back, so that a GPU shows the fault too.
"""

import torch

from tests.device.kernels import scale, scale_kernel

CASES = {}
N = 64


def case(function):
    CASES[function.__name__] = function
    return function


def dawdle():
    torch.cuda._sleep(600_000_000)


def filled(value, *shape):
    made = torch.full(shape or (N,), float(value), device="cuda")
    torch.cuda.synchronize()
    return made


def holds(tensor, value):
    return bool((tensor == value).all())


@case
def side_stream_starts_early(fault, side, main):
    x = filled(1)
    dawdle()
    x.add_(1)
    if not fault:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        return holds(scale(x), 4)


@case
def result_is_used_early(fault, side, main):
    x, y = filled(1), filled(0)
    with torch.cuda.stream(side):
        dawdle()
        scale_kernel[(N // 16,)](x, y, N, 2.0, BLOCK=16)
    if not fault:
        main.wait_stream(side)
    return holds(y, 2)


@case
def input_is_overwritten_early(fault, side, main):
    x = filled(1)
    with torch.cuda.stream(side):
        dawdle()
        y = scale(x)
        done = side.record_event()
    if not fault:
        done.wait()
    x.zero_()
    torch.cuda.synchronize()
    return holds(y, 2)


@case
def event_is_recorded_before_the_work(fault, side, main):
    x, event = filled(1), torch.cuda.Event()
    with torch.cuda.stream(side):
        event.record()
        dawdle()
        x.add_(1)
        if not fault:
            event.record()
    main.wait_event(event)
    return holds(x, 2)


@case
def the_wrong_stream_is_synchronised(fault, side, main):
    x = filled(1)
    with torch.cuda.stream(side):
        dawdle()
        x.add_(1)
    (main if fault else side).synchronize()
    return x.cpu().tolist() == [2] * N


@case
def item_waits_for_its_own_stream(fault, side, main):
    x, other = filled(1), filled(1)
    with torch.cuda.stream(side):
        dawdle()
        x.add_(1)
    with torch.cuda.stream(main if fault else side):
        other[0].item()
    return holds(x, 2)


@case
def a_query_that_succeeds_is_a_wait(fault, side, main):
    x = filled(1)
    with torch.cuda.stream(side):
        dawdle()
        x.add_(1)
    while not (main if fault else side).record_event().query():
        pass
    return holds(x, 2)


@case
def a_query_alone_is_no_wait(fault, side, main):
    x = filled(1)
    with torch.cuda.stream(side):
        dawdle()
        x.add_(1)
    while not side.query() and not fault:
        pass
    return holds(x, 2)


@case
def order_passes_through_a_third_stream(fault, side, main):
    x, third = filled(1), torch.cuda.Stream()
    with torch.cuda.stream(side):
        dawdle()
        x.add_(1)
    if not fault:
        third.wait_stream(side)
    main.wait_stream(third)
    return holds(x, 2)


@case
def columns(fault, side, main):
    x = filled(0, 8, 8)
    with torch.cuda.stream(side):
        dawdle()
        x[:, : 4 + fault].fill_(1)
    x[:, 4:].fill_(2)
    main.wait_stream(side)
    return holds(x[:, :4], 1) and holds(x[:, 4:], 2)


@case
def a_kernel_given_the_whole_tensor_writes_part(fault, side, main):
    x, y = filled(1), filled(0)
    with torch.cuda.stream(side):
        dawdle()
        scale_kernel[(N // 16,)](x, y, 21 + fault, 2.0, BLOCK=16)
    y[21:].fill_(3)
    x[21 + fault :].zero_()
    main.wait_stream(side)
    return holds(y[:21], 2) and holds(y[21:], 3)


@case
def rows_by_index(fault, side, main):
    cache, odd = filled(0, 8, 8), torch.tensor([1, 3], device="cuda")
    others, rows = torch.tensor([0, 2 + fault], device="cuda"), filled(1, 2, 8)
    with torch.cuda.stream(side):
        dawdle()
        cache[odd] = rows
    cache.index_copy_(0, others, cache[others] + 2)
    main.wait_stream(side)
    return holds(cache[others], 2)


@case
def pinned_result_is_read_early(fault, side, main):
    x, host = filled(1), torch.zeros(N, pin_memory=True)
    dawdle()
    host.copy_(x, non_blocking=True)
    if not fault:
        main.synchronize()
    return holds(host, 1)


@case
def a_copy_to_the_host_that_does_not_block(fault, side, main):
    x = filled(7 + fault)
    dawdle()
    return x.to("cpu", non_blocking=fault).tolist() == [7 + fault] * N


@case
def numpy_reads_early(fault, side, main):
    x = filled(17 + fault)
    dawdle()
    values = x.to("cpu", non_blocking=True).numpy()
    if not fault:
        main.synchronize()
    right = holds(values, 17 + fault)
    del values
    main.synchronize()
    return right


@case
def pinned_source_is_overwritten_early(fault, side, main):
    host = torch.ones(N, pin_memory=fault)  # pageable memory is staged before the call returns
    dawdle()
    x = host.cuda(non_blocking=True)
    host.zero_()
    return holds(x, 1)


@case
def numpy_overwrites_a_pinned_source(fault, side, main):
    host = torch.ones(N, pin_memory=True)
    values = host.numpy()
    dawdle()
    x = host.cuda(non_blocking=fault)
    values[3] = 0
    return holds(x, 1)


@case
def memory_is_reused_without_record_stream(fault, side, main):
    x = filled(1, 3 << 20)
    with torch.cuda.stream(side):
        dawdle()
        y = x[:N] * 2
    if not fault:
        x.record_stream(side)
    del x
    torch.zeros(3 << 20, device="cuda")
    torch.cuda.synchronize()
    return holds(y, 2)


@case
def memory_is_reused_after_a_wait(fault, side, main):
    x = filled(1, 3 << 20)
    with torch.cuda.stream(side):
        dawdle()
        y = x[:N] * 2
    del x
    if not fault:
        main.wait_stream(side)
    torch.zeros(3 << 20, device="cuda")
    torch.cuda.synchronize()
    return holds(y, 2)


@case
def new_memory_was_a_temporary(fault, side, main):
    x = filled(1, 3 << 20)
    dawdle()
    total = (x + 1)[:N] * 1
    out = torch.empty_like(x)
    if not fault:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        out.fill_(7)
    torch.cuda.synchronize()
    return holds(total, 2) and holds(out, 7)


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        dawdle()
        return gradient * ctx.factor, None


@case
def backward_runs_on_the_stream_of_the_forward(fault, side, main):
    x, factor = filled(1).requires_grad_(), filled(1)
    with torch.cuda.stream(side):
        loss = Slow.apply(x, factor).sum()
    main.wait_stream(side)
    with torch.cuda.stream(side if fault else main):
        loss.backward()
    factor.zero_()
    torch.cuda.synchronize()
    return holds(x.grad, 1)


@case
def branches_of_a_backward_pass_join(fault, side, main):
    x, factor = filled(1).requires_grad_(), filled(2)
    hidden = x * 3
    side.wait_stream(main)
    with torch.cuda.stream(side):
        left = Slow.apply(hidden, factor)
    right = hidden * 5
    main.wait_stream(side)
    x.grad = filled(0)
    (left + right).sum().backward()
    with torch.cuda.stream(side if fault else main):
        return holds(x.grad, 21)


@case
def a_graph_forks(fault, side, main):
    x, graph = filled(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        capturing = torch.cuda.current_stream()
        side.wait_stream(capturing)
        with torch.cuda.stream(side):
            dawdle()
            x.add_(1)
        if not fault:
            capturing.wait_stream(side)
        y = scale(x)
        capturing.wait_stream(side)
    graph.replay()
    return holds(y, 4)


@case
def a_graph_is_replayed_on_a_side_stream(fault, side, main):
    x, graph = filled(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dawdle()
        x.add_(1)
    with torch.cuda.stream(side):
        graph.replay()
    if not fault:
        main.wait_stream(side)
    return holds(x, 2)


def run(name, fault):
    return CASES[name](fault, torch.cuda.Stream(), torch.cuda.current_stream())
