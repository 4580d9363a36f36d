"""A decorated kernel inside torch.compile: two operators in the graph hand its tensors to the sampler.

Dynamo traces `_traced` and `_encode`, so they keep to the Python that it knows. The arguments' structure travels
as JSON text, which is a constant of the graph and so survives the compiler's caches.
"""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import has_side_effect

from gpuemu_core.sdk.basics import dtypes
from gpuemu_core.sdk.kernels import SUSPENDED, Function, Unchecked
from gpuemu_core.sdk.live import SITES, Attempt, join_compiler, key_of

_UNKNOWN = '["unknown"]'
_MOST_OPEN = 64

# Calls whose inputs have been copied, by the address of their ticket. Only a tensor orders two operators, and
# the compiler may interleave those of two calls.
_open: dict[int, tuple[Attempt, list[int]]] = {}


@functools.cache
def install() -> Any:
    library = torch.library.Library("gpuemu", "DEF")
    library.define("before(str site, str shape, str precision, Tensor[] tensors, SymInt[] sizes) -> Tensor")
    library.define("after(Tensor ticket, Tensor[] inputs, str shape, Tensor[] tensors, SymInt[] sizes) -> ()")
    library.impl("before", _before, "CompositeExplicitAutograd")
    library.impl("after", _after, "CompositeExplicitAutograd")
    library.impl("before", lambda site, shape, precision, tensors, sizes: _ticket(tensors), "Meta")
    library.impl("after", lambda *arguments: None, "Meta")
    torch.library.register_vmap("gpuemu::before", _before_batched, lib=library)
    torch.library.register_vmap("gpuemu::after", lambda *arguments: (None, None), lib=library)
    # Or it is deleted as dead code. An ordered effect would do too, but breaks inside torch.cond.
    has_side_effect(torch.ops.gpuemu.after.default)
    join_compiler(torch.compiler.is_dynamo_compiling, _traced)
    return library


def _traced(site: Any, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Not is_exporting(), which torch 2.11 folds to True in every compilation.
    if torch.compiler._is_exporting_flag:
        return function(*args, **kwargs)
    tensors: list[Any] = []
    sizes: list[Any] = []
    parts = [_encode(value, tensors, sizes) for value in args[0 if site.receiver_names is None else 1 :]]
    if site.receiver_names is not None:
        kept = {name: getattr(args[0], name) for name in site.receiver_names if hasattr(args[0], name)}
        parts = ['["object",' + _encode(kept, tensors, sizes) + "]", *parts]
    shape = '["list",["list"' + "".join(["," + part for part in parts]) + "],"
    shape += _encode(kwargs, tensors, sizes) + "]"
    if not tensors:
        return function(*args, **kwargs)
    device = tensors[0].device.type
    precision = f"{torch.get_autocast_dtype(device)}" if torch.is_autocast_enabled(device) else ""
    ticket = torch.ops.gpuemu.before.default(
        site.token, shape, precision, [t.detach() for t in tensors], sizes
    )
    result = function(*args, **kwargs)
    outputs: list[Any] = []
    lengths: list[Any] = []
    returned = _encode(result, outputs, lengths)
    torch.ops.gpuemu.after.default(
        ticket, [t.detach() for t in tensors], returned, [t.detach() for t in outputs], lengths
    )
    return result


def _encode(value: Any, tensors: list[Any], sizes: list[Any]) -> str:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return f'["tensor",{len(tensors) - 1}]'
    if value is None:
        return '["constant",null]'
    if isinstance(value, bool | int | float | torch.SymBool | torch.SymInt | torch.SymFloat):
        return _encode_number(value, tensors, sizes)
    if isinstance(value, str):
        return _UNKNOWN if '"' in value or "\\" in value else f'["constant","{value}"]'
    if isinstance(value, torch.dtype):
        return f'["dtype","{value}"]'
    if isinstance(value, tuple | list):
        kind = "list" if isinstance(value, list) else "tuple"
        return f'["{kind}"' + "".join(["," + _encode(part, tensors, sizes) for part in value]) + "]"
    if isinstance(value, dict):
        return '["dict"' + "".join(["," + _encode((key, value[key]), tensors, sizes) for key in value]) + "]"
    return _UNKNOWN


def _encode_number(value: Any, tensors: list[Any], sizes: list[Any]) -> str:
    """Writing a symbolic number down would make the graph fit only that value."""
    if torch.fx.experimental.symbolic_shapes.has_static_value(value):
        if isinstance(value, bool):
            return '["constant",true]' if value else '["constant",false]'
        return f'["int","{int(value)}"]' if isinstance(value, int) else f'["float","{float(value)}"]'
    if isinstance(value, bool | torch.SymBool):
        return _UNKNOWN
    if isinstance(value, int | torch.SymInt):
        sizes.append(value)
        return f'["size",{len(sizes) - 1}]'
    tensors.append(torch.ones((), dtype=torch.float64) * value)
    return f'["item",{len(tensors) - 1}]'


def _decode(node: Sequence[Any], tensors: Sequence[Any], sizes: Sequence[int]) -> Any:
    kind, *rest = node
    if kind in ("list", "tuple", "dict", "object"):
        parts = [_decode(part, tensors, sizes) for part in rest]
        if kind == "object":
            return types.SimpleNamespace(**parts[0])
        return {"list": list, "tuple": tuple, "dict": dict}[kind](parts)
    if kind == "unknown":
        raise Unchecked("holds an object that a graph cannot pass on")
    readers = {
        "tensor": tensors.__getitem__,
        "item": lambda at: tensors[at].item(),
        "size": sizes.__getitem__,
        "dtype": lambda name: getattr(torch, name.removeprefix("torch.")),
        "int": int,
        "float": float,
        "constant": lambda value: value,
    }
    return readers[kind](rest[0])  # type: ignore[operator]


def _ticket(tensors: Sequence[Any]) -> Any:
    # On the inputs' device, since an operator on the CPU would switch CUDA graphs off.
    return tensors[0].new_empty(1, dtype=torch.uint8)


def _before(token: str, shape: str, precision: str, tensors: Sequence[Any], sizes: Sequence[int]) -> Any:
    ticket, site = _ticket(tensors), SITES.get(token)
    if _open and (lost := _open.pop(ticket.data_ptr(), None)) is not None:
        lost[0].abandon()
    if site is None or SUSPENDED.get():
        return ticket
    numbers = [t.item() for t in tensors if t.dim() == 0 and t.is_cpu] if '"item"' in shape else ()
    key = shape, precision, key_of(tensors, {}), *sizes, *numbers
    if next(site.sampler.counter) < site.sampler.due_at and key in site.sampler.seen:
        return ticket
    attempt = site.begin(
        key,
        lambda: _decode(json.loads(shape, strict=False), tensors, sizes),
        dtypes.canonical(precision) if precision else None,
    )
    if attempt is not None:
        if len(_open) >= _MOST_OPEN:
            _open.pop(next(iter(_open)))[0].abandon()
        _open[ticket.data_ptr()] = attempt, [id(tensor) for tensor in tensors]
    return ticket


def _after(
    ticket: Any, inputs: Sequence[Any], shape: str, tensors: Sequence[Any], sizes: Sequence[int]
) -> None:
    if not _open or (opened := _open.pop(ticket.data_ptr(), None)) is None:
        return
    attempt, now = opened[0], dict(zip(opened[1], inputs, strict=True))
    try:
        result = _decode(json.loads(shape, strict=False), tensors, sizes)
    except Unchecked as reason:
        attempt.refuse(reason)
    else:
        attempt.finish(result, lambda tensor: now.get(id(tensor), tensor))


def _before_batched(
    info: Any, axes: Any, token: str, shape: str, precision: str, tensors: Sequence[Any], sizes: Sequence[int]
) -> tuple[Any, None]:
    if (site := SITES.get(token)) is not None and not SUSPENDED.get():
        site.skip("traced")
    return _ticket(tensors), None
