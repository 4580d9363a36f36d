"""Keeping the outline of a sampled call until it is judged, in case it has to be saved."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import inspect
import types
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.infer.calls import BUFFERS
from gpuemu_core.live import checks, frameworks, trees
from gpuemu_core.live.checks import Copier, Entry, Finding, elements
from gpuemu_core.live.contracts import Request
from gpuemu_core.live.mapping import RESULT, MappedEntry
from gpuemu_core.live.observer import Observer
from gpuemu_core.live.op_calls import OpContract
from gpuemu_core.live.reference_calls import ReferenceContract
from gpuemu_core.live.saved.calls import Made, OpMade, Saving, saving, ways_of
from gpuemu_core.live.saved.describing import Describer, Reading, Slot, slot_for
from gpuemu_core.live.wrapper import original
from gpuemu_core.model.registration import suspended
from gpuemu_core.plugin.live import Unchecked
from gpuemu_core.plugin.saving import Unsaved

# The check itself copies the inputs twice and the results once, and must not find the queue full.
_SHARE_OF_QUEUE = 0.2


class Remembered:
    """Holds no array but weights. With `snapshots`, which is a number of bytes, it copies the others."""

    def __init__(
        self,
        kernel: Any,
        contract: OpContract | ReferenceContract,
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        observer: Observer,
        snapshots: int,
    ) -> None:
        self._kernel, self._contract, self._mode, self._snapshots = (
            kernel,
            contract,
            observer.precision,
            snapshots,
        )
        self._context = contextvars.copy_context()  # A compiler keeps its settings there.
        args, kwargs = arguments
        if any(hasattr(type(each), "next_functions") for each in args[:1]):
            raise Unchecked("an autograd context would keep its whole graph alive")
        # A layer outlives its call, and is read only if the call fails.
        self._receiver = list(args[:1]) if contract.entry.takes_receiver else []
        tree = trees.Tree(objects=isinstance(contract, ReferenceContract))
        self._template = tree.add([list(args[len(self._receiver) :]), dict(kwargs)], "")
        arrays = [leaf.array for leaf in tree.leaves]
        for leaf in tree.leaves:
            leaf.array = None
        held = trees.Tree()
        if snapshots:
            held.add([self._receiver, contract.entry.receiver], "")
        slots = slots_at_the_call(
            [*arrays, *(leaf.array for leaf in held.leaves)], observer.copier, snapshots
        )
        self._given = slots[: len(arrays)]
        self._given = [slot if slot.is_weight else replace(slot, array=None) for slot in self._given]
        self._held = slots[len(arrays) :]

    def save(self, finding: Finding, request: Request) -> Saving:
        """Raises Unsaved."""
        return self._context.run(self._save, finding, request)

    def _save(self, finding: Finding, request: Request) -> Saving:
        # These take no memory, and have all that binding the arguments looks at.
        arrays = [
            slot.array if slot.is_weight else np.broadcast_to(np.zeros((), slot.form.dtype), slot.form.shape)
            for slot in self._given
        ]
        known = {id(slot.array): slot for slot in self._held} | dict(
            zip(map(id, arrays), self._given, strict=True)
        )
        args, kwargs = trees.build(self._template, arrays)
        args, entry, kernel = [*self._receiver, *args], self._contract.entry, self._kernel
        if self._receiver and type(args[0]) is types.SimpleNamespace:
            args[0] = _owner_of(args[0], kernel)
        function = getattr(kernel, checks.entry_point(kernel)) if isinstance(kernel, type) else kernel
        positional = [
            p.name
            for p in getattr(entry, "own", entry).signature.parameters.values()
            if p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        made = Made(function, args, kwargs, ["self"] * len(self._receiver) + positional)
        describer = Describer(finding.framework, keeps_values=bool(self._snapshots), copied=known)
        reference, mode = self._reference(args, kwargs), self._mode
        with suspended():
            ways = ways_of(describer, made, reference, finding.framework, mode)
        if RESULT in request.sources:
            ways = [msgspec.structs.replace(way, result=request.sources[RESULT].text) for way in ways]
        is_twin = getattr(self._contract, "twin_of", None) is not None
        return saving(describer, ways, finding.framework, is_twin=is_twin, mode=mode, request=request)

    def _reference(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Made | OpMade | None:
        contract = self._contract
        receiver, bound = contract.entry.bind(args, kwargs)
        read = _readings(contract.entry, args, kwargs)
        if isinstance(contract, OpContract):
            op, inputs, _ = contract.bind(args, kwargs)
            inputs |= {name: each for name, each in read.items() if inputs.get(name) is not None}
            named = {**getattr(receiver, "__dict__", {}), **bound.arguments, **kwargs}
            out = next((named[name] for name in BUFFERS if checks.is_array(named.get(name))), None)
            return OpMade(op, inputs, out, named.get("inplace") is True or named.get("in_place") is True)
        if contract.twin_of and frameworks.eager_twin(self._kernel):
            return None
        if contract.passing is None:
            return Made(contract.reference, args, kwargs)
        bound.arguments.update(read)
        given, keywords = contract.passing.arguments(bound)
        return Made(contract.reference, [receiver] * contract.passing.receiver + given, keywords)


def slots_at_the_call(arrays: Sequence[Any], copier: Copier, snapshots: int) -> list[Slot]:
    """Those that are not weights are copied now, if snapshots are on and the queue has room to spare."""
    slots = list(map(slot_for, arrays))
    passing = {at: slot.form for at, slot in enumerate(slots) if not slot.is_weight}
    nbytes = sum(elements(form.shape) * dtypes.to_numpy(form.dtype).itemsize for form in passing.values())
    copies = {}
    if snapshots and nbytes <= min(snapshots, _SHARE_OF_QUEUE * copier.limit):
        with contextlib.suppress(Unchecked):
            copies = copier.copy({str(at): (arrays[at], {}) for at in passing})
    return [replace(s, fetch=copies.get(str(at))) if at in passing else s for at, s in enumerate(slots)]


def _readings(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Reading]:
    """What a map makes of the arguments must stay tied to them."""
    if not isinstance(entry, MappedEntry):
        return {}
    receiver, bound = entry.own.bind(args, kwargs)
    given, found = {"self": receiver, **bound.arguments}, {}
    for name, source in entry.sources.items():
        if source.root in given and name != RESULT:
            root, text = given[source.root], source.text
            if type(root) is dict and source.attribute:  # one of its `**kwargs`
                root, text = root.get(source.attribute), text.partition(".")[2]
            found[name] = Reading(source.root, root, text)
    return found


def _owner_of(kept: types.SimpleNamespace, kernel: Any) -> Any:
    """A compiled graph hands on only those attributes of `self` that the check reads. They tell whose they are."""

    def identity(value: Any) -> Any:
        adapter = frameworks.owner(type(value))
        return (
            adapter.memory_of(value) if adapter else value if isinstance(value, int | float | str) else None
        )

    def is_kernel(method: Any) -> bool:
        return original(getattr(method, "__func__", method)) is kernel

    name, objects = getattr(kernel, "__name__", ""), gc.get_objects()
    if isinstance(kernel, type):
        found = [each for each in objects if issubclass(type(each), kernel)]
    else:
        kinds = {
            kind for kind in set(map(type, objects)) if is_kernel(inspect.getattr_static(kind, name, None))
        }
        found = [each for each in objects if type(each) in kinds]
        found += [each.__self__ for each in objects if type(each) is types.MethodType and is_kernel(each)]
    for each in found:
        if all(identity(getattr(each, key, None)) == identity(value) for key, value in vars(kept).items()):
            return each
    raise Unsaved("the object that it was called on is gone")
