"""Following memory that nobody wrote through torch ops, and reporting it where it reaches a result."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_core.sdk.showing import is_paused
from gpuemu_core.sdk.traces import Place
from gpuemu_device.buffers import DEFINED, TAINTED, UNWRITTEN, Buffer, memory_at
from gpuemu_device.recording import Recording, user_line
from gpuemu_device.torch_cuda.aten import Call, Effect
from gpuemu_device.torch_cuda.storage import allocation_of, has_memory, known, storage_of, tensors_in, view_of

# Repeated, these bytes are a NaN in every float format of two bytes or more, and no arithmetic yields it.
POISON = b"\xf5\xff"
_POISON_PAIR = int.from_bytes(POISON, "little", signed=True)
# Poison costs real memory, which a workspace that is mostly unused would not.
MAX_POISONED_BYTES = 1 << 30
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMPARING = frozenset(
    """lt le gt ge max min amax amin aminmax argmax argmin maximum minimum fmax fmin clamp clamp_min clamp_max
    cummax cummin sort topk""".split()  # noqa: SIM905
)
_StandIn = Callable[[Any, np.ndarray], Any]


def poison_bits(dtype: Any) -> int:
    """The poison, as the integer of the same size."""
    if dtype.itemsize == 1:
        return 1 if dtype == torch.bool else 0xFF
    return int.from_bytes(POISON * (min(dtype.itemsize, 8) // 2), "little", signed=True)


def poison(session: Recording, tensor: Any) -> None:
    """Count a new device tensor as unwritten."""
    allocation = allocation_of(tensor)
    address, size = allocation.buffer.address, allocation.buffer.nbytes
    if session.exceeds_sample(size // tensor.element_size()):
        allocation.buffer = Buffer(address, size, written=session.request.muted)
        allocation.made_at = user_line()
    elif session.request.muted:
        ctypes.memset(address, 0, size)
    elif size > MAX_POISONED_BYTES:
        session.note(
            f"torch.empty above {MAX_POISONED_BYTES >> 30} GiB is not checked for unwritten elements"
        )
    elif size and _is_tracked(tensor):
        if tensor.is_cpu:
            _fill_with_poison(tensor, address, size)
        allocation.buffer = Buffer(address, size, written=False)
        allocation.poisoned = True
        allocation.made_at = user_line()
        if session.trace and session.trace.room:
            session.trace.blank[allocation.buffer] = Place(*allocation.made_at or ("", 0))


def spoil(session: Recording, tensor: Any) -> None:
    """Fill a new tensor with the poison, without following it. The allocator may give zeros by luck."""
    storage = storage_of(tensor)
    if session.exceeds_sample(storage.nbytes() // tensor.element_size()):
        session.lost = True
        allocation_of(tensor).buffer.forget()
    elif tensor.is_cpu and _is_tracked(tensor) and 0 < storage.nbytes() <= MAX_POISONED_BYTES:
        _fill_with_poison(tensor, storage.data_ptr(), storage.nbytes())


def _fill_with_poison(tensor: Any, address: int, size: int) -> None:
    if tensor.element_size() == 1:
        ctypes.memset(address, poison_bits(tensor.dtype), size)
    else:
        np.frombuffer(memory_at(address), np.int16, size // 2).fill(_POISON_PAIR)


def undefined_states(session: Recording, tensor: Any) -> np.ndarray | None:
    """The state of each element, or None if all are defined."""
    allocation = known(tensor)
    if allocation is None or allocation.buffer.defined or not _is_tracked(tensor):
        return None
    view = view_of(tensor)
    states = view.states()
    if not states.any():
        if view.covers_buffer():  # so that nobody has to look again
            view.buffer.states, view.buffer.fill = None, DEFINED
        return None
    if allocation.poisoned and _written_behind_our_back(view.values(), states, tensor.dtype):
        session.unseen = True
        allocation.buffer = Buffer(view.buffer.address, view.buffer.nbytes)
        return None
    return states


def _written_behind_our_back(values: np.ndarray, states: np.ndarray, dtype: Any) -> bool:
    """Native code that is given a pointer writes without a trace, except that the poison goes."""
    if dtype == torch.bool:
        return not values[states == UNWRITTEN].all()
    held = np.ascontiguousarray(values[states == UNWRITTEN]).view(np.uint8)
    return not np.isin(held, (*POISON, 1)).all()


def require_defined(session: Recording, tensor: Any, what: str = "the result") -> None:
    if session.lost or session.exceeds_sample(tensor.numel()):
        return
    states = undefined_states(session, tensor)
    if states is not None:
        allocation_of(tensor).reported = True
        raise session.found(_fault(tensor, states, what))


def is_plain_result(session: Recording, tensor: Any) -> bool:
    """Whether it is an ordinary tensor on the device, in memory of which every byte is known to be defined."""
    if type(tensor) is not torch.Tensor or session.request.sample or not tensor.numel():
        return False
    allocation = known(tensor)
    is_defined = allocation is not None and allocation.on_device and allocation.buffer.defined
    return is_defined and not (tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def require_untainted(session: Recording, tensor: Any) -> None:
    """What a kernel computed from unwritten memory has become a result once it leaves the device."""
    if is_paused():  # Somebody at a debugger's prompt wants to see it.
        return
    allocation = known(tensor)
    if allocation is not None and not allocation.buffer.defined:
        _require_known(session, tensor)
    if allocation is None or allocation.reported or "kernel" not in (allocation.buffer.origin or ()):
        return
    states = undefined_states(session, tensor)
    if states is not None and (tainted := states % UNWRITTEN).any():
        allocation.reported = True
        raise session.found(_fault(tensor, tainted, "a tensor copied to the host"))


def _require_known(session: Recording, tensor: Any) -> None:
    if session.exceeds_sample(tensor.numel()) or (session.lost and view_of(tensor).states().any()):
        raise session.found(Unsupported("the host reads values that were not computed at this size"))


def warn_if_undefined(session: Recording, tensor: Any) -> None:
    """The values leave torch, where the undefined ones may or may not be used."""
    states = undefined_states(session, tensor)
    allocation = known(tensor)
    if states is not None and allocation and allocation.last_kernel and not allocation.reported:
        session.warn(str(_fault(tensor, states, "a tensor read by the host")))


def _fault(tensor: Any, states: np.ndarray, what: str) -> KernelFault:
    allocation = allocation_of(tensor)
    origin = allocation.buffer.origin or {}
    unwritten = states == UNWRITTEN
    never = bool(unwritten.any())
    wrong = unwritten if never else states != DEFINED
    index = [int(each) for each in np.unravel_index(np.argmax(wrong), wrong.shape)]
    text = f"{np.count_nonzero(wrong)} of {wrong.size} elements of {what}"
    details: dict[str, Any] = {"index": index, "count": int(np.count_nonzero(wrong))}
    if not never and "race" in origin:
        message = f"{text} depend on a race, the first at {index}: {origin['race']}"
        return KernelFault("race", message, {**origin, **details})
    if not never:
        message = f"{text} were computed from memory that was never written, the first at {index}"
        history, known_details = ("", {}) if "kernel" in origin else allocation.history()
        message += _describe(origin) + history
        return KernelFault("uninitialised_read", message, {**known_details, **origin, **details})
    details["offset"] = sum(at * stride for at, stride in zip(index, tensor.stride(), strict=True))
    history, known_details = allocation.history()
    message = f"{text} were never written, the first at {index}{history}"
    return KernelFault("unwritten", message, {**known_details, **details})


def _describe(origin: Mapping[str, Any]) -> str:
    if {"thread", "kernel", "file", "line", "argument", "offset"} <= origin.keys():  # in CUDA's words
        return "; {kernel} read {argument}[{offset}] at {file}:{line}".format_map(origin)
    parts = [f"{key} {origin[key]}" for key in ("program", "argument", "offset") if key in origin]
    if "file" in origin:
        parts.insert(0, f"{origin['file']}:{origin.get('line', 0)}")
    reader = origin.get("kernel") or origin.get("operator")
    return f"; read by {reader} ({', '.join(parts)})" if reader else ""


def run_and_follow(session: Recording, call: Call) -> tuple[Any, list[Any]]:
    """Run a torch op and give what it wrote the right states. Returns its result and those tensors."""
    # A custom operator may have side effects, or write to an argument without saying so.
    read = [] if call.effect in (Effect.OPAQUE, Effect.PYTHON) else call.read
    doubtful = [(each, states) for each in read if (states := undefined_states(session, each)) is not None]
    if not doubtful:
        result = call.run()
        written = call.written(result)
        for tensor in written:
            _mark_written(tensor)
        return result, written
    if call.effect is Effect.COPY:
        result = call.run()
        written = call.written(result)
        outcomes: Sequence[Any] = [doubtful[0][1]] * len(written)
    else:
        result, written, outcomes = _run_with_probes(session, call, doubtful)
    _record(call, doubtful, written, outcomes)
    return result, written


def _run_with_probes(
    session: Recording, call: Call, doubtful: list[tuple[Any, np.ndarray]]
) -> tuple[Any, list[Any], list[Any]]:
    """An output element is undefined if it changes when the undefined inputs do. That fits every op."""
    # Poison and its opposite may both lose a comparison that real garbage would win.
    stand_ins = (_opposite, _largest, _smallest) if call.operator.name in _COMPARING else (_opposite,)
    probes = [probe for stand_in in stand_ins if (probe := _probe(call, doubtful, stand_in))]
    try:
        result = call.run()
    except (IndexError, RuntimeError):
        if not probes:
            raise
        raise _reached_host(session, call, doubtful) from None
    written = call.written(result)
    changed: list[Any] = [np.False_] * len(written)
    for other, twins in probes:
        pairs = dict(zip(map(id, tensors_in([result])), tensors_in([other]), strict=True)) | twins
        if not written and result != other and not (result != result and other != other):
            raise _reached_host(session, call, doubtful)
        if any(tensor.shape != pairs[id(tensor)].shape for tensor in written):
            raise _reached_host(session, call, doubtful)
        changed = [old | _differs(new, pairs[id(new)]) for old, new in zip(changed, written, strict=True)]
    moved = call.effect is Effect.MOVE and all(np.all(states % UNWRITTEN == 0) for _, states in doubtful)
    return result, written, [each * np.uint8(UNWRITTEN if moved else TAINTED) for each in changed]


def _probe(
    call: Call, doubtful: list[tuple[Any, np.ndarray]], stand_in: _StandIn
) -> tuple[Any, dict[int, Any]] | None:
    """The op's result with other values in the undefined elements, and the arguments that it got."""
    twins = {id(tensor): tensor.clone() for tensor in call.mutated}
    twins |= {id(tensor): _with_other_values(tensor, states, stand_in) for tensor, states in doubtful}
    args, kwargs = tree_map_only(
        torch.Tensor, lambda each: twins.get(id(each), each), (call.args, call.kwargs)
    )
    generator = call.kwargs.get("generator") or torch.default_generator
    before = generator.get_state() if call.operator.random else None
    try:
        return call.func(*args, **kwargs), twins
    except (IndexError, RuntimeError):
        return None  # the op objects to the stand-in values, or will now fail by itself
    finally:
        if before is not None:
            generator.set_state(before)


def _opposite(tensor: Any, _: np.ndarray) -> Any:
    if tensor.is_floating_point():
        return torch.where(tensor.double().isnan(), 1.0, torch.nan).to(tensor.dtype)
    return (tensor == 0).to(tensor.dtype)


def _extreme(end: str, tensor: Any, states: np.ndarray) -> Any:
    """Only an unwritten element can be anything: one that was computed from it may have a narrow range."""
    if tensor.dtype == torch.bool:
        return tensor
    limits = (torch.finfo if tensor.is_floating_point() else torch.iinfo)(tensor.dtype)
    return _merged(tensor, states == UNWRITTEN, torch.tensor(getattr(limits, end), dtype=tensor.dtype))


_largest, _smallest = partial(_extreme, "max"), partial(_extreme, "min")


def _with_other_values(tensor: Any, states: np.ndarray, stand_in: _StandIn) -> Any:
    return _merged(tensor, states != DEFINED, stand_in(tensor, states))


def _merged(tensor: Any, where: np.ndarray, other: Any) -> Any:
    bits, chosen = INTEGERS[tensor.element_size()], torch.from_numpy(np.asarray(where))
    # The same strides, so that the op adds in the same order and rounds alike.
    twin = torch.empty_like(tensor)
    twin.view(bits).copy_(torch.where(chosen, other.view(bits), tensor.view(bits)))
    return twin


def _differs(first: Any, second: Any) -> Any:
    if not _is_tracked(first):
        return np.False_
    if not first.is_floating_point():
        return np.asarray((first != second).numpy())
    # A compact twin of a strided input may be summed in another order, so rounding is no difference.
    slack = torch.finfo(first.dtype).eps ** 0.5
    first, second = first.detach().double(), second.detach().double()
    scale = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0.0
    close = torch.isclose(first, second, rtol=slack, atol=scale * slack**2, equal_nan=True)
    return np.asarray((~close).numpy())


def _reached_host(session: Recording, call: Call, doubtful: list[tuple[Any, np.ndarray]]) -> Exception:
    name = "item" if call.operator.name == "_local_scalar_dense" else call.operator.name
    return session.found(_fault(*doubtful[0], f"a tensor given to {name}()"))


def _record(
    call: Call, doubtful: list[tuple[Any, np.ndarray]], written: Sequence[Any], outcomes: Sequence[Any]
) -> None:
    source = allocation_of(doubtful[0][0])
    file, line = user_line()
    origin = source.buffer.origin
    if origin is None and call.effect is Effect.COMPUTE:
        origin = {"operator": f"torch's {call.operator.name}", "file": file, "line": line}
    for tensor, states in zip(written, outcomes, strict=True):
        states = np.array(states)
        _mark_written(tensor)
        if states.any() and _is_tracked(tensor):
            view_of(tensor).set_states(states, origin)
            target = allocation_of(tensor)
            target.poisoned, target.reported = False, source.reported
            target.made_at = target.made_at or source.made_at
            target.last_kernel = target.last_kernel or source.last_kernel


def _mark_written(tensor: Any) -> None:
    allocation = known(tensor)
    if allocation is None or (allocation.buffer.defined and not allocation.buffer.twins):
        return
    if _is_tracked(tensor):
        buffer = allocation.buffer
        inexact = buffer.inexact
        view_of(tensor).mark_written()
        buffer.inexact = inexact  # `exactness` decides that
    else:
        allocation.buffer = Buffer(allocation.buffer.address, allocation.buffer.nbytes)
        allocation.buffer.inexact = True


def _is_tracked(tensor: Any) -> bool:
    """Whether the engine has a name for the tensor's elements."""
    return tensor.dtype in _TRACKED and has_memory(tensor)


_TRACKED = frozenset(
    getattr(torch, name)
    for name in """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 uint16 uint32 uint64
    float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz""".split()  # noqa: SIM905
)
