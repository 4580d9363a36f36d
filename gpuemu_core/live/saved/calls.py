"""Saving a call that failed: today's code by name, and what really ran as a trace."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuemu_core.base import dtypes
from gpuemu_core.live.checks import Finding
from gpuemu_core.live.contracts import Request
from gpuemu_core.live.saved.describing import Describer, Slot
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.live.saved.tracing import Raised, traced
from gpuemu_core.model import saved as data
from gpuemu_core.model.calling import reference_arguments
from gpuemu_core.model.op import Op, per_dtype
from gpuemu_core.model.saved import Call, Compiled, Graph, Instance, Missing, Named, OpCall, Saved, Way
from gpuemu_core.ops import find_op
from gpuemu_core.plugin.saving import Unsaved
from gpuemu_core.project import targets


@dataclass(frozen=True)
class Saving:
    """What a check hands to the store."""

    saved: Saved
    slots: Sequence[Slot]  # one for each of its inputs

    @property
    def doubt(self) -> str | None:
        """Why a replay would probably not show the fault."""
        lacks = [each for compiled in data.find(Compiled, self.saved.ways) for each in compiled.lacks]
        if not lacks or any(way.is_recording for way in self.saved.ways):
            return None
        return f"it needs {lacks[0]}, which is not at the top level of a file"


@dataclass(frozen=True)
class Made:
    """A call of a function. Among its arguments, an array may be a Slot."""

    function: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    names: Sequence[str] = ()  # of the positional arguments


@dataclass(frozen=True)
class OpMade:
    op: Op
    inputs: Mapping[str, Any]
    out: Any = None
    inplace: bool = False


def saving(
    describer: Describer,
    ways: Sequence[Way],
    framework: str,
    *,
    is_twin: bool,
    mode: str | None = None,
    request: Request | None = None,
) -> Saving:
    request, inputs = request or Request(), describer.inputs
    if any(slot.form.device == "emulated" for slot in describer.slots):
        # Seen from this thread, which has no emulated device, a module's tensors are on the CPU.
        inputs = [
            msgspec.structs.replace(each, place="device")
            if slot.array is not None and not slot.is_numpy
            else each
            for each, slot in zip(inputs, describer.slots, strict=True)
        ]
    saved = Saved(
        data.VERSION,
        framework,
        inputs,
        [msgspec.structs.replace(way, sources=_hashes(way)) for way in ways],
        is_twin,
        mode,
        None if request.precision is None else dtypes.canonical_precision(request.precision),
        dict(per_dtype("atol", request.atol)),
        dict(per_dtype("rtol", request.rtol)),
    )
    return Saving(saved, describer.slots)


def completed(saving: Saving, finding: Finding, is_a_target: bool) -> Saving:
    """With what only the failure says. A trace is of the forward pass, so it shows no wrong gradient."""
    saved, verdict = saving.saved, finding.verdict
    if verdict.kind == "gradient":
        if not (ways := [way for way in saved.ways if not way.is_recording]):
            raise Unsaved("a backward pass needs the kernel at the top level of a file")
        saved = msgspec.structs.replace(saved, ways=ways, gradient=verdict.output or "")
    # A test that a campaign writes would not see errors that only lean one way.
    has_op = finding.op is not None and finding.op.reference is not None
    has_campaign = is_a_target and has_op and not (verdict.details.get("drift") and not verdict.wrong)
    return Saving(msgspec.structs.replace(saved, has_campaign=has_campaign), saving.slots)


def ways_of(
    describer: Describer, kernel: Made, reference: Made | OpMade | None, framework: str, mode: str | None
) -> list[Way]:
    """`reference` is None for compiled code that is judged against its source. Raises Unsaved."""
    call = described_call(describer, kernel)
    if reference is None:
        return _of_compiled(describer, call, framework, mode)
    named = described_reference(describer, reference)
    kept = None if obstacle_in(named) else named
    references: list[Any] = (
        [kept] if isinstance(kept, OpCall) else [kept, *_traced(describer, named, framework, kept)]
    )
    if not (usable := list(filter(None, references))):
        raise Unsaved(f"its reference needs {obstacle_in(named)}")
    return ways_to_run(describer, call, call, usable, framework, mode, _todays(call))


def ways_to_run(
    describer: Describer,
    call: Call,
    real: Call,
    references: Sequence[Call | OpCall],
    framework: str,
    mode: str | None,
    what: str,
) -> list[Way]:
    """`call` by name, if it runs on what the record holds; and its trace, or else that of `real`."""
    obstacle, recorded, refusal = obstacle_in(call), [], ""
    for as_saved in (True, False) if saver_for(framework).can_trace else ():
        try:
            graph, files = traced(describer, call if as_saved else real, framework, mode, as_saved=as_saved)
        except Unsaved as reason:
            is_broken = as_saved and isinstance(reason, Raised)
            obstacle = obstacle or ("more than a record holds of its arguments" if is_broken else None)
            refusal = f", and {reason}"
            if real is call and not any(each.local is not None for each in data.find(Missing, call)):
                break
        else:
            obstacle = None if as_saved else obstacle
            sources = dict.fromkeys(files, "")
            recorded = [
                Way(
                    "the operators that it ran then",
                    graph,
                    references[-1],
                    is_recording=True,
                    sources=sources,
                )
            ]
            break
    if obstacle and not recorded:
        raise Unsaved(f"it needs {obstacle}{refusal}")
    return [*(Way(what, call, each) for each in references if not obstacle), *recorded]


def _of_compiled(describer: Describer, call: Call, framework: str, mode: str | None) -> list[Way]:
    obstacle = obstacle_in(call)
    ways = [] if obstacle else [Way(_todays(call), call, None)]
    compiled = next(data.find(Compiled, call.function), None)
    if compiled is not None and saver_for(framework).can_trace:
        source = data.rewritten(call, lambda part: part.function if part is compiled else NotImplemented)
        try:
            graph = traced(describer, source, framework, mode)[0]
        except Unsaved as reason:
            if obstacle or isinstance(reason, Raised):
                raise Unsaved(f"it needs {obstacle}, and {reason}" if obstacle else str(reason)) from None
        else:
            again = Call(msgspec.structs.replace(compiled, function=graph.function), graph.args)
            ways.append(Way("the operators of its source, compiled afresh", again, None))
    if not ways:
        raise Unsaved(f"it needs {obstacle}")
    return ways


def described_call(describer: Describer, made: Made) -> Call:
    function = describer.describe(made.function, "self")
    paths = [*made.names, *(f"args_{at}" for at in range(len(made.names), len(made.args)))]
    args = [describer.describe(value, path) for value, path in zip(made.args, paths, strict=False)]
    return Call(
        function, args, {name: describer.describe(value, name) for name, value in made.kwargs.items()}
    )


def described_reference(describer: Describer, reference: Made | OpMade) -> Call | OpCall:
    if isinstance(reference, Made):
        return described_call(describer, reference)
    op, builtin = reference.op, find_op(reference.op.name)
    is_builtin = builtin is not None and builtin.reference is op.reference
    if (spelling := op.spelling if is_builtin else _op_target(op)) is None:
        if op.reference is None:
            raise Unsaved(f"its op {op.name} is not at the top level of a file")
        return described_call(describer, Made(op.reference, *reference_arguments(op, reference.inputs)))
    given = {name: value for name, value in reference.inputs.items() if name not in op.omitted}
    # The op's own settings, such as a mode's name, are no user's text.
    inputs = {n: value if type(value) is str else describer.describe(value, n) for n, value in given.items()}
    return OpCall(spelling, inputs, describer.describe(reference.out, "out"), reference.inplace)


def _op_target(op: Op) -> str | None:
    for home in (sys.modules.get(str(getattr(op.reference, "__module__", None))), sys.modules["__main__"]):
        for member in list(vars(home).values()) if home else ():
            if isinstance(member, Op) and (member.reference, member.signature) == (
                op.reference,
                op.signature,
            ):
                return targets.spell(member, [home])
    return None


def _traced(describer: Describer, reference: Any, framework: str, kept: Call | None) -> list[Call]:
    """In case its file cannot be loaded where the record is run."""
    try:
        return (
            [traced(describer, reference, framework, None, is_reference=True)[0]]
            if saver_for(framework).can_trace
            else []
        )
    except Unsaved as reason:
        if kept is None:
            raise Unsaved(f"its reference needs {obstacle_in(reference)}, and {reason}") from None
        return []


def obstacle_in(call: Call | OpCall) -> str | None:
    """Code may never look at an attribute that is left out. It does need its classes and its arguments."""
    direct = data.find(Missing, call, skipping=(Instance,))
    code: list[Any] = []
    for each in data.find(Instance, call):
        hooks = [part for name, part in each.state.items() if "forward" in name]
        code += [each.kind, *each.methods.values(), *hooks]
    missing = next(direct, None) or next(data.find(Missing, code, skipping=(Instance,)), None)
    return missing.what if missing else None


def _todays(call: Call) -> str:
    named = next(data.find(Named, call.function), None)
    return f"today's {named.target}" if named else "today's code"


def _hashes(way: Way) -> dict[str, str]:
    named: Iterable[str] = (each.target.rpartition(":")[0] for each in data.find(Named, way))
    imported = (source for graph in data.find(Graph, way) for source in graph.imports)
    found = {
        source: targets.source_hash(f"{source}:") for source in sorted({*way.sources, *named, *imported})
    }
    return {source: digest for source, digest in found.items() if digest}
