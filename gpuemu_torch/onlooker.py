"""Finding out whether a float32 call on a real GPU multiplied in tf32. Every operator runs as it would have.

Native code shows no steps, so it is found by what they leave unexplained: memory that is read though nothing
was seen to write it, or an input that no result was seen to come from.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gpuemu_torch.widening import PRODUCTS, ThreadMode

_BLANK = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_BLANK |= {"zeros", "zeros_like", "new_zeros"}  # Native code may add to these.
_FILLS = frozenset({"copy", "fill", "zero"})


class TorchOnlooker(ThreadMode):
    """Implements `plugin.live.Onlooker`."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.saw_tf32 = self.missed_some = False
        self._inputs = frozenset(
            _memories(each for each in inputs if each.dtype == torch.float32 and each.dim())
        )
        # By memory: the inputs that its values were seen to come from.
        self._sources = {memory: frozenset([memory]) for memory in self._inputs}
        self._blank: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self:
            yield

    def launched(self, arguments: Sequence[Any]) -> None:
        memories = _memories(arguments)
        self._flow(memories, memories)

    def collect(self, results: Sequence[Any]) -> None:
        memories = _memories(results)
        reached = frozenset().union(*(self._sources.get(memory, ()) for memory in memories))
        is_computed = any(self._is_written(memory) for memory in memories)
        self.missed_some |= not (is_computed and reached >= self._inputs) or not self._blank.isdisjoint(
            memories
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        try:
            self._note(func, args, kwargs or {}, result)
        except Exception:  # noqa: BLE001 - what cannot be followed must not fail the program
            self.missed_some = True
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__.rstrip("_")
        if func.namespace != "aten":
            # Its launches are seen, but not its operators.
            self.saw_tf32 |= torch.backends.cuda.matmul.fp32_precision == "tf32"
            return
        if func.is_view:
            return
        read, made = _memories(tree_leaves((args, kwargs))), _memories(tree_leaves(result))
        for memory in set(made) - set(read):  # An address is used again.
            self._sources.pop(memory, None)
            self._blank.discard(memory)
        if name in _BLANK:
            self._blank.update(made)
            return
        overwritten = made if name in _FILLS or "out" in kwargs else []
        self.missed_some |= any(memory in self._blank and memory not in overwritten for memory in read)
        self._flow(read, made)
        self.saw_tf32 |= _may_use_tf32(func, name)

    def _flow(self, read: Sequence[int], written: Sequence[int]) -> None:
        sources = frozenset().union(*(self._sources.get(memory, ()) for memory in read)) | {_WRITTEN}
        self._sources.update(dict.fromkeys(written, sources))
        self._blank.difference_update(written)

    def _is_written(self, memory: int) -> bool:
        return _WRITTEN in self._sources.get(memory, ())


_WRITTEN = 0  # among a memory's sources


def _may_use_tf32(func: Any, name: str) -> bool:
    if "conv" in name and torch.backends.cudnn.conv.fp32_precision == "tf32":
        return True
    if (
        any(kind in name for kind in ("rnn", "lstm", "gru"))
        and torch.backends.cudnn.rnn.fp32_precision == "tf32"
    ):
        return True
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and _may_multiply(func, name)


@functools.cache
def _may_multiply(func: Any, name: str) -> bool:
    """In inference mode, an operator such as `linear` arrives whole."""
    is_whole = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    is_simple = torch.Tag.pointwise in func.tags or "norm" in name or "softmax" in name
    is_move = name in ("to", "contiguous", "reshape", "flatten", "type_as")
    return any(word in name for word in PRODUCTS) or (is_whole and not is_simple and not is_move)


def _memories(values: Iterable[Any]) -> list[int]:
    tensors = (each for each in values if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return [int(tensor.untyped_storage()._cdata) for tensor in tensors]
