"""What a kernel is checked against, worked out from what the decorator was given."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpuemu_core.base.errors import NO_SCHEMA, UsageError
from gpuemu_core.infer.signatures import infer_op
from gpuemu_core.live import frameworks
from gpuemu_core.live.checks import Entry
from gpuemu_core.live.mapping import MappedEntry, Source
from gpuemu_core.live.natives import documented_signature
from gpuemu_core.live.op_calls import OpContract, attribute_names
from gpuemu_core.live.passing import match_parameters
from gpuemu_core.live.reference_calls import ReferenceContract
from gpuemu_core.model.op import Op, PerDtype
from gpuemu_core.model.signature import parse_signature
from gpuemu_core.ops import find_op
from gpuemu_core.plugin.live import Function, LiveAdapter, Mode
from gpuemu_core.run.subject import kernel_name
from gpuemu_core.run.tolerances import with_tolerances
from gpuemu_core.store.failures import Store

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
    # Which of the kernel's arguments the op or reference gets: as written, and once it has been read.
    arguments: str = ""
    sources: Mapping[str, Source] = field(default_factory=dict)
    # For code that has no decorator: how another process loads the kernel and its op.
    target: str | None = None
    op_target: str | None = None
    # For a compiler's backend: the function that was compiled, and whose it is.
    twin: tuple[Function, LiveAdapter] | None = None
    # What GPUEMU_WATCH=auto took it for, such as "Triton kernel". None for what a user named.
    kind: str | None = None

    @property
    def is_bare(self) -> bool:
        return self.op is None and self.reference is None

    def adjust(self, op: Op) -> Op:
        return with_tolerances(op, atol=self.atol, rtol=self.rtol, precision=self.precision)


def contract_for(kernel: Any, request: Request, name: str) -> OpContract | ReferenceContract:
    """Raises UsageError, saying what is needed, if there is nothing to check against."""
    twin = request.twin or frameworks.eager_twin(kernel)
    entry = entry_of(twin[0] if twin else kernel)
    entry = MappedEntry.over(entry, request.sources) if request.sources else entry
    if request.reference is not None and request.op is None:
        passing = match_parameters(entry, request.reference, name)
        return ReferenceContract(request.reference, entry, name, request.adjust, passing)
    if twin is not None and request.op is None:
        return ReferenceContract(twin[0], entry, name, request.adjust, twin_of=twin[1])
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


def entry_of(kernel: Any) -> Entry:
    if is_launched(kernel):
        names = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in kernel.arg_names
        ]
        return Entry(inspect.Signature(names), False, None)
    entry = Entry.of(kernel)
    return replace(entry, signature=documented_signature(kernel) or entry.signature)


def is_launched(kernel: Any) -> bool:
    """A Triton kernel, which is not called as a function is."""
    return hasattr(kernel, "arg_names")


def op_from_calls(contract: ReferenceContract, signatures: Collection[str]) -> Op:
    """An op to fuzz, from this process's calls or else from stored live failures."""
    calls = []
    for text in list(signatures) or [
        record.header.signature
        for record in Store().listing().records
        if record.origin == "live" and record.header.kernel == contract.name
    ]:
        with contextlib.suppress(UsageError):
            calls.append(parse_signature(text))
    parameters = contract.entry.signature.parameters
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    # Nested arguments, and state that a module keeps, cannot be written in a signature.
    calls = [call for call in calls if required <= {p.name for p in call.inputs} <= parameters.keys()]
    if not calls:
        raise UsageError(
            f"{contract.name} has {NO_SCHEMA}: give it one, as in "
            '@gpuemu.validate("x[B, H], w[H] -> [B, H]", reference=...), or call it once first'
        )

    def reference(*positional: Any, **keywords: Any) -> Any:
        bound = contract.entry.signature.bind_partial()
        bound.arguments.update(zip((p.name for p in calls[0].inputs), positional, strict=False), **keywords)
        bound.apply_defaults()
        args, kwargs = contract.passing.arguments(bound) if contract.passing else (bound.args, bound.kwargs)
        return contract.reference(*args, **kwargs)

    reference.__wrapped__ = contract.reference  # type: ignore[attr-defined]
    return contract.adjust(infer_op(calls, reference, contract.name))


def receiver_names(contract: OpContract | ReferenceContract) -> tuple[str, ...] | None:
    """The attributes of `self` that a check may read; None if the first argument is no receiver."""
    mapped = contract.entry.attributes_of_first() if isinstance(contract.entry, MappedEntry) else None
    if not contract.entry.takes_receiver:
        return mapped
    return *(mapped or ()), *_read_unasked(contract)


def _read_unasked(contract: OpContract | ReferenceContract) -> tuple[str, ...]:
    if isinstance(contract, OpContract):
        return tuple(name for param in contract.op.inputs for name in attribute_names(contract.op, param))
    is_passed = contract.passing is None or contract.passing.receiver
    return tuple(getattr(getattr(contract.reference, "__code__", None), "co_names", ())) if is_passed else ()


def builtin_named_like(name: str) -> Op | None:
    owner, _, last = name.rpartition(".")
    return find_op(owner if last in _ENTRY_POINTS else last)


def name_of(kernel: Any) -> str:
    """`softmax`, or `RMSNorm.forward` for a method."""
    while is_launched(kernel) and is_launched(getattr(kernel, "fn", None)):  # an autotuner has no name
        kernel = kernel.fn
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
