"""A torch op as a graph keeps it: addresses and numbers, and no claim on the memory of its arguments."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_device.buffers import Buffer
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_device.streams.clocks import Locator
from gpuemu_device.streams.graphs import Capture
from gpuemu_device.streams.recycling import TENANCIES, Tenancy
from gpuemu_device.torch_cuda import definedness, tracking
from gpuemu_device.torch_cuda.aten import Call, Effect, describe_call
from gpuemu_device.torch_cuda.storage import (
    Allocation,
    allocation_in,
    allocation_of,
    has_memory,
    known,
    on_device,
    place,
    storage_of,
    unobserved,
)

_MUST_REGISTER_GENERATORS = torch.__version__ < "2.12"


@dataclass
class Holdings:
    """What a graph of torch's owns."""

    storages: list[Any] = field(default_factory=list)  # its private pool
    engines: list[Any] = field(default_factory=list)  # of the generators that were registered with it


HOLDINGS: weakref.WeakKeyDictionary[Capture, Holdings] = weakref.WeakKeyDictionary()


def replaying() -> Recording:
    session = emulating()
    if session is None:
        raise RuntimeError(
            "this graph was captured inside gpuemu.emulate() and cannot be replayed outside it"
        )
    return session


@contextmanager
def unwatched() -> Iterator[None]:
    """No mode, autograd or autocast sees what a replay does."""
    with unobserved(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def keep(capture: Capture, made: Sequence[Any]) -> None:
    """Memory that is allocated during a capture stays the graph's."""
    for tensor in made if capture in HOLDINGS else ():
        if allocation := known(tensor):
            HOLDINGS[capture].storages.append(storage_of(tensor))
            TENANCIES[allocation] = Tenancy(None)


def watch_frees(name: str, locate: Locator, reached: Mapping[Buffer, Allocation]) -> Callable[[], None]:
    """Returns what a replay calls first. Pinned memory, and that of any graph's pool, is kept for it."""
    kept = [each for each in reached.values() if each.pinned or TENANCIES.get(each, Tenancy()).home is None]
    pooled = [each.storage() for each in kept]
    return functools.partial(_require_alive, name, locate, dict(reached), pooled)


def _require_alive(name: str, locate: Locator, reached: Mapping[Buffer, Allocation], _: object) -> None:
    for buffer, allocation in reached.items():
        storage = allocation.storage()
        if buffer.nbytes and (storage is None or storage.data_ptr() != buffer.address):
            place, (history, _) = locate(), allocation.history()
            where = " at {}:{}".format(*place) if place else ""
            text = (
                f"{name}, captured{where}, is replayed on a tensor of {buffer.nbytes} bytes that has since been "
                f"{'freed' if storage is None else 'resized'}; a graph keeps addresses, not tensors{history}"
            )
            details = {"kernel": name} | (dict(zip(("file", "line"), place, strict=True)) if place else {})
            raise replaying().found(KernelFault("out_of_bounds", text, details))
        if storage is not None and allocation_in(storage).buffer is not buffer:
            # The engine holds the record of that time, which takes over what is known now.
            vars(buffer).update(vars(allocation.buffer))
            allocation.buffer = buffer


def rehearse(session: Recording, capture: Capture, call: Call, cuda: bool) -> Any:
    """The op's result in a capture: new tensors are unwritten, and nothing else changes."""
    if any(not has_memory(each) or session.exceeds_sample(each.numel()) for each in call.tensors):
        raise unsupported(f"{call.operator.name} cannot be captured on tensors of this size or layout")
    if call.effect is Effect.OPAQUE:
        raise unsupported(f"{call.func} is native code for the CPU, which a graph cannot capture")
    generator = call.kwargs.get("generator") or torch.default_generator
    engines = [torch.default_generator, *HOLDINGS.get(capture, Holdings()).engines]
    if _MUST_REGISTER_GENERATORS and all(generator._cdata != each._cdata for each in engines):
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
    state = generator.get_state() if call.operator.random else None
    try:
        try:
            return _rehearse_on(session, call, cuda, 0)
        except (IndexError, RuntimeError) as error:
            if isinstance(error, (KernelFault, Unsupported)):
                raise
            return _rehearse_on(session, call, cuda, 1)  # as a divisor or a probability has to be
    finally:
        if state is not None:
            generator.set_state(state)


def _rehearse_on(session: Recording, call: Call, cuda: bool, value: int) -> Any:
    """Only running an op gives the very shapes, strides and errors that a replay will meet."""
    twins = {id(each): _filled_like(each, value) for each in call.tensors if on_device(each)}
    twins |= {id(each): each.clone() for each in call.mutated if id(each) not in twins}
    args, kwargs = tree_map_only(
        torch.Tensor, lambda each: twins.get(id(each), each), (call.args, call.kwargs)
    )
    rehearsal = describe_call(call.func, args, kwargs)
    result = tracking.run(session, rehearsal, cuda)
    for made in rehearsal.written(result)[len(rehearsal.mutated) :]:
        (definedness.poison if on_device(made) else definedness.spoil)(session, made)
    for tensor in call.mutated:
        if tensor.shape != twins[id(tensor)].shape:  # an `out` that the op resizes
            tensor.resize_(twins[id(tensor)].shape)
    originals = {id(twins[id(each)]): each for each in call.tensors if id(each) in twins}
    return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)


def _filled_like(tensor: Any, value: int) -> Any:
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    twin = torch.full((extent if tensor.numel() else 0,), value, dtype=tensor.dtype)
    place(twin)
    return twin.as_strided(tensor.shape, tensor.stride())


class _Address:
    def __init__(self, tensor: Any) -> None:
        self.allocation, self._dtype = allocation_of(tensor), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._flags = tensor.is_conj(), tensor.is_neg()

    def tensor(self) -> Any:
        storage = self.allocation.storage()
        made = torch.empty(0, dtype=self._dtype).set_(
            torch.UntypedStorage() if storage is None else storage, *self._layout
        )
        torch._C._set_conj(made, self._flags[0])
        torch._C._set_neg(made, self._flags[1])
        return made


class Op:
    def __init__(self, name: str, locate: Locator, call: Call, cuda: bool, made: Sequence[Any]) -> None:
        self._func, self._cuda = call.func, cuda
        self._named, self._is_copy = tracking.destination.named, call.effect is Effect.COPY
        self._in_backward = tracking.destination.in_backward
        self._has_grad = torch.is_grad_enabled()  # some ops then return more
        self._reached: dict[Buffer, Allocation] = {}
        self._arguments = tree_map_only(torch.Tensor, self._freeze, (call.args, call.kwargs))
        self._made = [self._freeze(each) for each in made]
        self._require_alive = watch_frees(name, locate, self._reached)

    def run(self, session: Recording) -> tuple[Call, list[Any]]:
        """Returns the call, and the tensors that hold its new results."""
        self._require_alive()
        call = describe_call(self._func, *tree_map_only(_Address, _Address.tensor, self._arguments))
        made, destination = [each.tensor() for each in self._made], tracking.destination
        outer = destination.named, destination.in_backward
        try:
            destination.named, destination.in_backward = self._named, self._in_backward
            with torch.set_grad_enabled(self._has_grad):
                results = call.written(tracking.run(session, call, self._cuda))[len(call.mutated) :]
            destination.named = None
            for target, result in zip(made, results, strict=True):
                copy = describe_call(torch.ops.aten.copy_.default, (target, result), {})
                tracking.run(session, copy, on_device(target))
        finally:
            destination.named, destination.in_backward = outer
        return call, made

    def _freeze(self, tensor: Any) -> Any:
        """A number in a tensor of the host's is passed by value."""
        if tensor.numel() and not (on_device(tensor) or self._is_copy):
            return tensor.clone()
        address = _Address(tensor)
        self._reached[address.allocation.buffer] = address.allocation
        return address
