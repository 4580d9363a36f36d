"""Copying what some parts of a graph read and give, in one call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import Fetch, Form, Unchecked
from gpuemu_core.sdk.live import Attempt, Retry, checks, frameworks
from gpuemu_torch.arrays import from_numpy, without_repeats
from gpuemu_torch.graphs.parts import Part
from gpuemu_torch.graphs.source import Source, numbers
from gpuemu_torch.snapshots import is_on_host

_SMALL_WEIGHT = 2**16  # elements
_SEEDS_BYTES = 1 << 12
_MOST_WATCHED = 1 << 22  # bytes of inputs that are copied again, to see that they were left alone

# A value of the call: a node's, or that of a graph's input afterwards, or what tells a draw.
Key: TypeAlias = Node | tuple[Node] | str


class Capture:
    """It is the call's tap too."""

    def __init__(self, source: Source, args: Sequence[Any], attempt: Attempt, *, is_training: bool) -> None:
        self._source, self._copier, self._attempt = source, attempt.copier, attempt
        self.graph, self._is_timed = source.digest, False
        self._args = dict(zip(source.inputs, args, strict=True))
        self.sizes = source.sizes_of(args)
        weights = {node: arg for node, arg in self._args.items() if isinstance(arg, torch.nn.Parameter)}
        self.weights = {weight.untyped_storage()._cdata for weight in weights.values()}
        self._is_weight = set(weights)
        # An optimiser will have changed a trained weight before its turn comes.
        self._lent = {
            node: weight
            for node, weight in weights.items()
            if weight.numel() > _SMALL_WEIGHT
            and not (is_training and weight.requires_grad)
            and not source.is_written_after(node)
        }
        self._versions: dict[Node, Any] = {}
        self._wanted: set[Key] = set()
        self._returned: set[Key] = set()
        self._names: dict[str, Key] = {}
        self._copies: dict[Key, tuple[Form, Fetch]] = {}
        self._fetched: dict[Key, np.ndarray] = {}
        self._lost: dict[Key | None, Exception] = {}
        self.nbytes = 0
        self.may_run_twice = self.doubts_replays = self.replay_differs = self.is_unsteady = False

    def extra_bytes(self, part: Part) -> int:
        return sum(map(self._bytes_of, set(_keys(part)) - self._wanted))

    def want(self, part: Part) -> None:
        self.nbytes += self.extra_bytes(part)
        self._wanted.update(_keys(part))

    def watch_inputs(self, room: float) -> None:
        """Those that the source only reads. A module's buffers are left out: observers write to them unannounced."""
        source, room = self._source, min(room - self.nbytes, _MOST_WATCHED)
        plain = {node: arg for node, arg in self._args.items() if node in source.arrays}
        written = {arg.untyped_storage()._cdata for n, arg in plain.items() if source.is_written_after(n)}
        for node, arg in plain.items():
            is_own = node not in self._is_weight and "_buffers_" not in node.name
            is_own = is_own and source.handed_out.isdisjoint(source.memory[node])
            is_read = node in self._wanted and is_own and arg.untyped_storage()._cdata not in written
            if is_read and (size := self._bytes_of(node)) <= room:
                room -= size
                self._wanted.add((node,))

    def overwritten(self, part: Part) -> Node | None:
        """An input of this part's that the call changed, and the source does not."""
        for node in part.inputs:
            if {node, (node,)} <= self._copies.keys() and not self._source.is_written_after(node):
                before, after = (dtypes.bits(self._values(key)) for key in (node, (node,)))
                if not np.array_equal(before, after):
                    return node
        return None

    def begin(self) -> None:
        """Before the call, which may overwrite its inputs."""
        self._names = {getattr(key, "name", key): key for key in self._wanted if not isinstance(key, tuple)}
        for node, arg in self._args.items():
            if node in self._wanted and isinstance(arg, torch.Tensor):
                self._copy(node, arg)
        self._lent = {node: weight for node, weight in self._lent.items() if node in self._wanted}
        self._versions = {node: _version(weight) for node, weight in self._lent.items()}
        self._args = {
            node: arg
            for node, arg in self._args.items()
            if (node,) in self._wanted or not isinstance(arg, torch.Tensor)
        }

    def __call__(self, name: str, tensor: Any) -> None:
        key = self._names.get(name)
        if key is None or key in self._copies:
            return
        if is_on_host(tensor) or not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            with self.timed():
                self._copy(key, tensor)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """For work in the midst of the program's call, which the budget would not see."""
        was_timed, self._is_timed = self._is_timed, True
        try:
            with contextlib.nullcontext() if was_timed else self._attempt.timed():
                yield
        finally:
            self._is_timed = was_timed

    def lose(self, reason: str) -> None:
        self._lost[None] = Retry(reason)

    def note_difference(self, *, is_steady: bool) -> None:
        """A CUDA graph's replay gave other bits than the run that was tapped."""
        self.replay_differs, self.is_unsteady = True, self.is_unsteady or not is_steady

    def end(self, result: Any) -> None:
        """What the program gets takes the place of what the tap saw, unless the two came from unlike runs."""
        is_same_run = not self.replay_differs or (self.doubts_replays and not self.is_unsteady)
        given = zip(self._source.outputs, tree_leaves(result), strict=True)
        ends: dict[Key, Any] = {
            node: value for node, value in given if getattr(node, "op", "") != "placeholder"
        }
        ends.update(((node,), arg) for node, arg in self._args.items())
        for key, value in ends.items():
            if key in self._wanted and isinstance(value, torch.Tensor):
                if is_same_run:
                    self._returned.add(key)
                    self._copy(key, value)
                else:
                    self._lost[key] = Retry("its results differ from run to run")
        self._args = {node: arg for node, arg in self._args.items() if not isinstance(arg, torch.Tensor)}

    def has(self, part: Part) -> bool:
        return all(key in self._copies or self._is_number(key) for key in _keys(part))

    def arguments(self, part: Part) -> list[Any]:
        """On the CPU, but for large weights, which are the program's own."""
        written = [
            at for node in part.inputs for at in self._source.memory[node] & self._source.writers.keys()
        ]
        if len(set(written)) < len(written):
            raise Unchecked("inputs share memory")
        return [*map(self._argument, part.inputs), *(self._tensor(str(draw)) for draw in part.draws)]

    def results(self, part: Part) -> tuple[Any, ...]:
        return tuple(self._tensor(key, is_result=True) for key in _results(part))

    def forms(self, part: Part) -> dict[str, Form]:
        keys: dict[str, Key] = {name: node for node, name in part.names.items()}
        keys |= {f"random_{at}": str(draw) for at, draw in enumerate(part.draws)}
        return {name: self._form(key) for name, key in keys.items() if key in self._copies}

    def confirm_weights(self, part: Part) -> None:
        """A write through `.data` leaves the version as it was."""
        for node in self._lent.keys() & set(part.inputs):
            weight = self._lent[node]
            now = frameworks.adapter_named("torch").snapshot(weight, _ends(weight.shape))()
            is_same = np.array_equal(dtypes.bits(now), dtypes.bits(self._values(node)))
            if not is_same or _version(weight) != self._versions[node]:
                raise Retry("weights changed")

    def _copy(self, key: Key, tensor: Any) -> None:
        try:
            rows = _ends(tensor.shape) if key in self._lent else {}
            self._copies[key] = checks.form_of(tensor), self._copier.copy({"": (tensor, rows)})[""]
        except Exception as error:  # noqa: BLE001 - this runs inside the program's compiled code
            self._lost[key] = error.with_traceback(None)

    def _bytes_of(self, key: Key) -> int:
        node = key[0] if isinstance(key, tuple) else key
        if isinstance(node, str):
            name, _, told_by = node.split("#")[:3]
            array = self._source.arrays.get(self._source.named[name])
            return _SEEDS_BYTES if told_by in ("cpu", "cuda") or array is None else array.nbytes(self.sizes)
        if isinstance(arg := self._args.get(node), torch.Tensor):
            share = min(1, 3 / arg.shape[0]) if node in self._lent else 1
            return int(arg.numel() * arg.element_size() * share)
        array = self._source.arrays.get(node)
        return array.nbytes(self.sizes) if array and self._source.is_known(array.shape) else 0

    def _is_number(self, key: Key) -> bool:
        return key in self._args or key in self._source.sizes

    def _argument(self, node: Node) -> Any:
        if node in self._args:
            return self._args[node]
        if node in self._source.sizes:
            return numbers([self._source.sizes[node]], self.sizes)[0]
        self._values(node)
        if node in self._lent:
            return self._lent[node]
        tensor = self._tensor(node)
        return torch.nn.Parameter(tensor, requires_grad=False) if node in self._is_weight else tensor

    def _form(self, key: Key, *, is_result: bool = False) -> Form:
        """As the source has it. A buffer holds the same elements in the same order, but may have other axes."""
        form = self._copies[key][0]
        if (
            not isinstance(key, Node)
            or not self._source.can_cut_at(key)
            or (is_result and key in self._returned)
        ):
            return form
        array = self._source.arrays[key]
        return replace(
            form, shape=numbers(array.shape, self.sizes), strides=numbers(array.strides, self.sizes)
        )

    def _values(self, key: Key) -> np.ndarray:
        if key not in self._copies:
            raise self._lost.get(key) or self._lost.get(None) or Retry("its values could not be seen")
        if key not in self._fetched:
            self._fetched[key] = self._copies[key][1]()
        return self._fetched[key]

    def _tensor(self, key: Key, *, is_result: bool = False) -> Any:
        values, form = from_numpy(self._values(key)), self._form(key, is_result=is_result)
        if values.numel() != torch.Size(form.shape).numel():
            raise Unchecked("a buffer is of another size")
        values = values.reshape(form.shape)
        if is_result or values.stride() == form.strides:
            return values
        tensor = torch.empty_strided(form.shape, form.strides, dtype=values.dtype, device="cpu")
        distinct = without_repeats(form.strides or ())
        tensor[distinct] = values[distinct]
        return tensor


def _results(part: Part) -> Iterable[Key]:
    return ((node,) if node.op == "placeholder" else node for node in part.results)


def _keys(part: Part) -> Iterable[Key]:
    return *part.inputs, *_results(part), *map(str, part.draws)


def _ends(shape: Sequence[int]) -> Mapping[int, Sequence[int]]:
    return {0: sorted({0, shape[0] // 2, shape[0] - 1})}


def _version(weight: Any) -> Any:
    return frameworks.adapter_named("torch").revision(weight), weight.data_ptr()
