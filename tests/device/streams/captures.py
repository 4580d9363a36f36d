"""What graphs do, what may not be captured, and which calls make the host wait."""

import threading

import torch

from tests.device.kernels import scale

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def counting(size=4):
    return torch.arange(size, dtype=torch.float32, device="cuda")


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def attempt(step):
    try:
        step()
    except (RuntimeError, ValueError) as error:
        return str(error).splitlines()[0]
    return None


@case
def capture_runs_nothing():
    x = counting()
    graph, _ = captured(lambda: x.add_(1))
    before = x.tolist()
    graph.replay()
    graph.replay()
    return before, x.tolist()


@case
def scalars_are_frozen():
    x, factor, on_host = counting(), [2.0], torch.tensor(3.0)
    scale(x)
    graph, y = captured(lambda: scale(x, factor[0]) * on_host + factor[0])
    factor[0] = 5.0
    on_host.fill_(7)
    x.add_(1)
    graph.replay()
    return y.tolist()


@case
def a_rebound_input_is_not_seen():
    old = counting()
    inputs = {"x": old}
    graph, y = captured(lambda: inputs["x"] * 2)
    inputs["x"] = old + 10
    graph.replay()
    return y.tolist()


@case
def a_pinned_source_is_read_at_each_replay():
    host, x, back = torch.zeros(4, pin_memory=True), counting(), torch.zeros(4, pin_memory=True)
    graph, _ = captured(lambda: back.copy_(x.copy_(host, non_blocking=True) + 1, non_blocking=True))
    host.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    return back.tolist()


@case
def the_default_stream_is_not_captured():
    x, y = counting(), counting()

    def work():
        x.add_(1)
        with torch.cuda.stream(torch.cuda.default_stream()):
            y.add_(1)
            return torch.cuda.is_current_stream_capturing()

    graph, inside = captured(work)
    graph.replay()
    graph.replay()
    return inside, x.tolist(), y.tolist()


@case
def random_numbers_are_those_of_eager_code():
    torch.manual_seed(1)
    eager = [torch.rand(4, device="cuda").tolist() for _ in range(3)]
    torch.manual_seed(1)
    graph, y = captured(lambda: torch.rand(4, device="cuda"))
    replayed = [(graph.replay(), y.tolist())[1] for _ in range(2)]
    return [*replayed, torch.rand(4, device="cuda").tolist()] == eager, eager[0] != eager[1]


@case
def a_registered_generator():
    generator, graph = torch.Generator("cuda").manual_seed(3), torch.cuda.CUDAGraph()
    eager = torch.rand(4, device="cuda", generator=generator).tolist()
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        y = torch.rand(4, device="cuda", generator=generator)
    generator.manual_seed(3)
    graph.replay()
    return y.tolist() == eager


@case
def a_training_step():
    weight, x = counting().requires_grad_(), counting()
    optimiser = torch.optim.SGD([weight], lr=0.25)
    captured_step, loss = captured(
        lambda: ((loss := (weight * x).sum()).backward(), optimiser.step(), loss)[2]
    )
    captured_step.replay()
    x.fill_(1)
    captured_step.replay()
    return weight.tolist(), loss.item()


@case
def graphed_callables():
    graphed = torch.cuda.make_graphed_callables(lambda x: x * x + 1, (counting().requires_grad_(),))
    x = (counting() + 1).requires_grad_()
    y = graphed(x)
    y.sum().backward()
    return y.tolist(), x.grad.tolist()


@case
def one_graph_reads_what_another_made():
    x = counting()
    first, y = captured(lambda: x + 1)
    second, z = captured(lambda: y * 2, pool=first.pool())
    first.replay()
    second.replay()
    return z.tolist()


@case
def the_default_stream_cannot_capture():
    return attempt(torch.cuda.CUDAGraph().capture_begin)


@case
def replay_without_a_capture():
    return attempt(torch.cuda.CUDAGraph().replay)


@case
def replay_after_reset():
    x = counting()
    graph, _ = captured(lambda: x + 1)
    graph.reset()
    return attempt(graph.replay)


@case
def a_second_capture_into_one_graph():
    x = counting()
    graph, _ = captured(lambda: x + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        return attempt(graph.capture_begin)


@case
def capture_ends_on_another_stream():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
    return attempt(graph.capture_end)


def in_a_thread(step):
    said = []
    thread = threading.Thread(target=lambda: said.append(attempt(step)))
    thread.start()
    thread.join()
    if said[0]:
        raise RuntimeError(said[0])


def on(stream, step):
    with torch.cuda.stream(stream):
        step()


def fork(side, step):
    side.wait_stream(torch.cuda.current_stream())
    on(side, step)


# Each is given a tensor, a side stream, an event that was recorded beforehand, and a finished graph.
STEPS = {
    "device synchronize": lambda x, side, event, graph: torch.cuda.synchronize(),
    "stream synchronize": lambda x, side, event, graph: torch.cuda.current_stream().synchronize(),
    "stream query": lambda x, side, event, graph: torch.cuda.current_stream().query(),
    "side synchronize": lambda x, side, event, graph: side.synchronize(),
    "side query": lambda x, side, event, graph: side.query(),
    "earlier event synchronize": lambda x, side, event, graph: event.synchronize(),
    "earlier event query": lambda x, side, event, graph: event.query(),
    "earlier event wait": lambda x, side, event, graph: event.wait(),
    "event synchronize": lambda x, side, event, graph: (event.record(), event.synchronize()),
    "event query": lambda x, side, event, graph: (event.record(), event.query()),
    "wait for a stream outside": lambda x, side, event, graph: torch.cuda.current_stream().wait_stream(side),
    "default stream joins": lambda x, side, event, graph: fork(torch.cuda.default_stream(), lambda: None),
    "unjoined work": lambda x, side, event, graph: fork(side, lambda: x.add_(1)),
    "unjoined, with no work": lambda x, side, event, graph: fork(side, lambda: None),
    "item": lambda x, side, event, graph: x[0].item(),
    "item on a side stream": lambda x, side, event, graph: on(side, x[0].item),
    "item in another thread": lambda x, side, event, graph: in_a_thread(x[0].item),
    "if": lambda x, side, event, graph: bool(x[0]),
    "tolist": lambda x, side, event, graph: x.tolist(),
    "nonzero": lambda x, side, event, graph: x.nonzero(),
    "to the host": lambda x, side, event, graph: x.cpu(),
    "to the host, not blocking": lambda x, side, event, graph: x.to("cpu", non_blocking=True),
    "from pageable memory": lambda x, side, event, graph: x.copy_(torch.ones(4)),
    "from pageable memory, not blocking": lambda x, side, event, graph: x.copy_(torch.ones(4), True),
    "from pinned memory": lambda x, side, event, graph: x.copy_(torch.ones(4).pin_memory()),
    "from a list": lambda x, side, event, graph: torch.tensor([1.0], device="cuda"),
    "set an element": lambda x, side, event, graph: x.__setitem__(0, 1.0),
    "replay": lambda x, side, event, graph: graph.replay(),
    "manual_seed": lambda x, side, event, graph: torch.cuda.manual_seed(5),
    "get_rng_state": lambda x, side, event, graph: torch.cuda.get_rng_state(),
    "manual_seed with the same seed": lambda x, side, event, graph: torch.cuda.manual_seed(x.seed),
    "initial_seed": lambda x, side, event, graph: torch.cuda.initial_seed(),
    "get_offset": lambda x, side, event, graph: torch.cuda.default_generators[0].get_offset(),
    "set_offset": lambda x, side, event, graph: torch.cuda.default_generators[0].set_offset(8),
    "set_rng_state": lambda x, side, event, graph: torch.cuda.set_rng_state(x.state),
    "pin_memory": lambda x, side, event, graph: torch.ones(4).pin_memory(),
    "empty_cache": lambda x, side, event, graph: torch.cuda.empty_cache(),
    "unregistered generator": lambda x, side, event, graph: x.uniform_(generator=x.generator),
    "mismatched shapes": lambda x, side, event, graph: x + x[:3],
}


def during_capture(step, mode="global"):
    """The errors of the step, and of ending the capture after it."""
    x, side, graph = counting(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x.generator, x.seed, x.state = (
        torch.Generator("cuda"),
        torch.cuda.initial_seed(),
        torch.cuda.get_rng_state(),
    )
    event, finished = side.record_event(), captured(lambda: x + 1)[0]
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode=mode)
        x.add_(1)
        return attempt(lambda: STEPS[step](x, side, event, finished)), attempt(graph.capture_end)


CASES |= {step: lambda step=step: during_capture(step) for step in STEPS}
CASES |= {
    f"{step}, {mode}": lambda step=step, mode=mode: during_capture(step, mode)
    for step in ("item", "item on a side stream", "item in another thread", "device synchronize")
    for mode in ("thread_local", "relaxed")
}

# Of `x`, four floats; `i`, two indices; `m`, a mask; `a`, a matrix; `t`, an image; and `p`, a parameter.
CALLS = """
x.sum(); x.sum().item(); x.cpu(); x.to("cpu", non_blocking=True); x.tolist(); repr(x); x.nonzero(); x[m]; x[i]
x[[0, 1]]; x[i.new_zeros(())]; x[torch.tensor([0, 1])]; x.masked_select(m); x.masked_fill(m, 1)
x.__setitem__(m, 1.0); x.__setitem__(m, x[:1].expand(3) + 1); x.__setitem__(i, 1.0)
x.__setitem__(i, x[:2] + 1); x.__setitem__(0, 1.0); x.__setitem__(slice(2), 1.0); x.__setitem__(0, x[1])
x.__setitem__([0, 1], x[:2] + 1); x.unique(); x.unique_consecutive(); i.bincount(); x.histc()
torch.equal(x, x + 0); torch.allclose(x, x); x.repeat_interleave(2); x[:2].repeat_interleave(i)
x[:2].repeat_interleave(i, output_size=1); torch.where(m); torch.where(m, x, 0.0); torch.where(m, 1.0, 0.0)
x * torch.tensor(2.0); x.fill_(x[0] + 1); x.fill_(torch.tensor(2.0)); x.masked_fill(m, x[0])
x.clamp(x[0], x[1]); x.index_fill(0, i, 1.0); x.sort(); x.topk(2); x.median(); x.cumsum(0)
(x + 1).multinomial(1); (x + 1).multinomial(2, True); torch.randperm(4, device="cuda"); torch.normal(x, x + 1)
torch.tensor([1.0], device="cuda"); torch.tensor(1.0, device="cuda"); torch.as_tensor([1.0], device="cuda")
x.new_tensor([1.0]); torch.full((2,), 1.0, device="cuda"); torch.arange(3, device="cuda")
torch.ones(2).cuda(); torch.ones(2).cuda(non_blocking=True); torch.ones(2).pin_memory().cuda()
torch.ones(4).copy_(x, True); torch.ones(0).cuda(); x[:0].cpu(); torch.nn.functional.one_hot(i)
torch.nn.functional.one_hot(i, 4); torch.nn.functional.cross_entropy(a, i)
torch.nn.functional.embedding(i, a); torch.linalg.inv(a); torch.linalg.inv_ex(a); torch.linalg.cholesky(a)
torch.linalg.svd(a); torch.linalg.eigh(a); torch.isin(x, x); torch._assert_async(m[1])
x.nonzero_static(size=2); x.masked_scatter(m, x); torch.nn.functional.dropout(x)
a.clone().requires_grad_().prod().backward(); a.clone().requires_grad_()[i].sum().backward()
a.clone().requires_grad_().max().backward()
torch.nn.functional.embedding(i, a.requires_grad_()).sum().backward(); x.histc(4, 0, 3)
x.index_fill(0, i, x[0]); torch.normal(x, 1.0); x.bernoulli_(0.5); x.mode(); x.kthvalue(1); x.quantile(0.5)
F.scaled_dot_product_attention(t, t, t, is_causal=True); F.scaled_dot_product_attention(t, t, t, a > 0, 0.1)
F.layer_norm(t, (2,)); F.group_norm(t, 1); F.batch_norm(a, x[:2], x[2:], training=True); F.conv2d(t, t)
F.rms_norm(t, (2,)); F.cross_entropy(a, i, label_smoothing=0.1); F.cross_entropy(a, a)
F.binary_cross_entropy(a, a); F.kl_div(a, a); F.interpolate(t, scale_factor=2.0, mode="bilinear")
F.pad(t, (1, 1, 1, 1), "reflect"); F.max_pool2d(t, 2); F.normalize(a); F.embedding_bag(i, a, i[:1])
F.gumbel_softmax(a, hard=True); F.grid_sample(t, t); F.cosine_similarity(a, a)
torch.nn.LSTM(2, 2, device="cuda")(a)
torch.nn.TransformerEncoderLayer(2, 1, 2, device="cuda")(a).sum().backward(); torch.searchsorted(x, x)
torch.searchsorted(x, 1.0); torch.bucketize(1.0, x); x.scatter_reduce(0, i, x, "amax"); x.take(i)
x.put(i, x[:2]); x.index_put((i,), x[:2], True); x.index_add(0, i, x[:2]); x.roll(1); x.cummax(0)
x.logcumsumexp(0); torch.linalg.solve(a, a); torch.linalg.det(a); torch.linalg.qr(a)
torch.linalg.matrix_exp(a); torch.linalg.norm(a, 2); torch.linalg.solve_triangular(a, a, upper=True)
torch.linalg.pinv(a); torch.cdist(a, a); torch.cov(a); torch.fft.rfft(x)
torch.linspace(0, 1, 4, device="cuda"); torch.tril_indices(2, 2, device="cuda"); torch.isclose(x, x); 2 ** x
1 / x; x // 2; torch.nn.utils.clip_grads_with_norm_(p, 1.0, torch.nn.utils.get_total_norm([x]))
torch.isin(x, 1.0); x.narrow(0, i[0], 1); torch.optim.AdamW([p], fused=True, capturable=True).step()
torch.optim.Adam([p], capturable=True).step(); torch.optim.Adam([p]).step()
torch.optim.SGD([p], momentum=0.9).step(); p.cumprod(0).sum().backward(); p.sort()[0].sum().backward()
p.median().backward(); p.norm().backward(); p.pow(p).sum().backward(); p[m].sum().backward()
p.masked_scatter(m, p).sum().backward(); p.repeat_interleave(2).sum().backward()
p.gather(0, i).sum().backward()
"""


@case
def calls_that_wait():
    waiting = {}
    for call in CALLS.strip().replace("\n", "; ").split("; "):
        x = counting()
        names = {"torch": torch, "x": x, "i": x[:2].long(), "m": x > 0, "a": torch.eye(2, device="cuda")}
        names |= {
            "F": torch.nn.functional,
            "t": counting().view(1, 1, 2, 2),
            "p": counting().requires_grad_(),
        }
        names["p"].grad = counting()
        torch.cuda.set_sync_debug_mode("error")
        try:
            waiting[call] = attempt(lambda: eval(call, names))  # noqa: B023
        finally:
            torch.cuda.set_sync_debug_mode(0)
    return waiting
