"""What a kernel is checked against, worked out from what the decorator was given."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from gpuemu_core.base.errors import UsageError
from gpuemu_core.live import frameworks
from gpuemu_core.live.checks import Entry
from gpuemu_core.live.free_calls import FreeContract
from gpuemu_core.live.op_calls import OpContract, attribute_names
from gpuemu_core.live.references import match_parameters
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.ops import find_op
from gpuemu_core.plugin.live import Function, LiveAdapter, Mode
from gpuemu_core.run.subject import kernel_name
from gpuemu_core.run.tolerances import with_tolerances

_ENTRY_POINTS = ("forward", "call", "__call__")


@dataclass(frozen=True)
class Request:
    op: Op | None = None
    reference: Function | None = None
    mode: Mode = "warn"
    sample_rate: float | None = None
    atol: PerDtype = None
    rtol: PerDtype = None
    precision: object = None
    name: str | None = None
    # For code that has no decorator: how another process loads the kernel and its op.
    target: str | None = None
    op_target: str | None = None
    # For a compiler's backend: the function that was compiled, and whose it is.
    twin: tuple[Function, LiveAdapter] | None = None

    def adjust(self, op: Op) -> Op:
        return with_tolerances(op, atol=self.atol, rtol=self.rtol, precision=self.precision)


def contract_for(kernel: Any, request: Request, name: str) -> OpContract | FreeContract:
    """Raises UsageError, saying what is needed, if there is nothing to check against."""
    twin = request.twin or frameworks.eager_twin(kernel)
    entry = Entry.of(twin[0] if twin else kernel)
    if request.reference is not None and request.op is None:
        passing = match_parameters(entry, request.reference, name)
        return FreeContract(request.reference, entry, name, request.adjust, passing)
    if twin is not None and request.op is None:
        return FreeContract(twin[0], entry, name, request.adjust, twin_of=twin[1])
    op = request.op or builtin_named_like(name)
    if op is None:
        raise UsageError(
            f"@gpuemu.validate does not know what {name} computes: name a built-in, as in "
            '@gpuemu.validate("softmax") (`gpuemu ops` lists them), or pass an Op or reference=; '
            "on compiled code, put it above torch.compile, jax.jit or tf.function"
        )
    contract = OpContract(request.adjust(op), entry, name)
    if not entry.takes_receiver and entry.receiver is None:
        contract.fitted()
    return contract


def receiver_names(contract: OpContract | FreeContract) -> tuple[str, ...] | None:
    """The attributes of `self` that a check may read; None if the first argument is no receiver."""
    if not contract.entry.takes_receiver:
        return None
    if isinstance(contract, OpContract):
        return tuple(name for param in contract.op.inputs for name in attribute_names(contract.op, param))
    is_passed = contract.passing is None or contract.passing.receiver
    return tuple(getattr(getattr(contract.reference, "__code__", None), "co_names", ())) if is_passed else ()


def builtin_named_like(name: str) -> Op | None:
    owner, _, last = name.rpartition(".")
    return find_op(owner if last in _ENTRY_POINTS else last)


def name_of(kernel: Any) -> str:
    """`softmax`, or `RMSNorm.forward` for a method."""
    twin = frameworks.eager_twin(kernel)
    source = twin[0] if twin else kernel
    qualified = getattr(source, "__qualname__", None) if inspect.isroutine(source) else None
    # A torch custom operator has only `_name`.
    short = (
        kernel_name(source) if hasattr(source, "__name__") else getattr(source, "_name", kernel_name(source))
    )
    short = short if isinstance(short, str) else kernel_name(source)
    if isinstance(qualified, str) and qualified.endswith(f".{getattr(source, '__name__', '')}"):
        inner = qualified.rpartition("<locals>.")[2]
        return short if inner.startswith("_VariableFunctions") else inner
    return short


def definition_of(kernel: Any) -> Hashable:
    """The same for every function that one `def` makes."""
    code = getattr(inspect.unwrap(kernel), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if inspect.iscode(code) else None
