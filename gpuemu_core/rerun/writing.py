"""A saved call as a test file that needs no store. Every stored text goes through repr, or is a checked name."""

from __future__ import annotations

import io
import pprint
import textwrap
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.fuzz.standalone import MAX_LITERAL_ELEMENTS, identifier, literal
from gpuemu_core.live import mapping
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.model import saved as data
from gpuemu_core.model.saved import Call, OpCall, Value
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.rerun.shrinking import Draft
from gpuemu_core.store.failures import Record

_NAMED = '''\
def named(source, path):
    """As its file has it today, without gpuemu's decorator."""
    first, *rest = path.split(".")
    found = gpuemu.load(f"{source}:__dict__")[first]
    for name in rest:
        found = getattr(found, name)
    return getattr(found, "__wrapped__", found) if "__gpuemu__" in getattr(found, "__dict__", ()) else found'''

_INSTANCE = '''\
def instance(kind, state, methods):
    """An object with these attributes."""
    if issubclass(kind, tuple):
        return kind(**state)
    made = object.__new__(kind)
    for base in kind.__mro__:
        if base.__module__ == "torch.nn.modules.module":
            base.__init__(made)
    vars(made).update(state, **{name: functools.partial(each, made) for name, each in methods.items()})
    return made'''

_TEMPLATE = '''\
"""The smallest failing call that `gpuemu minimize {seed}` found. Run it with pytest or python.{remark}"""

{imports}


{definitions}


def test_{name}():
{body}
    assert gpuemu.flush() and gpuemu.stats()[{counted!r}].passed


if __name__ == "__main__":
    test_{name}()
'''
_RECORDING = "\n\nIt runs a recording of what the program did, which no fix to the program can change.\n"


class _Source:
    def __init__(self) -> None:
        self.imports = dict.fromkeys(["import numpy as np", "import gpuemu"])
        self.definitions: dict[str, str] = {}

    def define(self, text: str) -> str:
        if not text or text.startswith("import "):
            self.imports |= dict.fromkeys(text.splitlines())
            return ""
        return self.definitions.setdefault(
            text, f"function_{sum(each.startswith('def NAME') for each in self.definitions)}"
        )

    def call(self, call: Call, function: str | None = None) -> str:
        return f"{function or self.spell(call.function)}({self.arguments(call.args, call.kwargs)})"

    def arguments(self, args: list[Value], kwargs: dict[str, Value]) -> str:
        return ", ".join([*map(self.spell, args), *(f"{name}={self.spell(x)}" for name, x in kwargs.items())])

    def spell(self, value: Value) -> str:
        match value:
            case data.Array(index):
                return f"arrays[{index}]"
            case data.Use(index):
                return f"v{index}"
            case data.Special(name):
                return name if name == "..." else f"float({name!r})"
            case data.Items(kind, items):
                parts = ", ".join(map(self.spell, items))
                tupled = f"({parts}{',' * (len(items) == 1)})"
                return {"list": f"[{parts}]", "tuple": tupled, "set": f"set({tupled})"}.get(
                    kind, f"slice({parts})"
                )
            case data.Table(table):
                held = {key: part for key, part in table.items() if not isinstance(part, data.Missing)}
                return "{" + ", ".join(f"{key!r}: {self.spell(part)}" for key, part in held.items()) + "}"
            case data.Named(target):
                self.define(_NAMED)
                return "named({!r}, {!r})".format(*target.rsplit(":", 1))
            case data.Instance(kind, state, methods):
                self.define("import functools")
                self.define(_INSTANCE)
                parts = ", ".join(map(self.spell, (kind, data.Table(state), data.Table(methods))))
                return f"instance({parts})"
            case data.Bound(function, args, kwargs):
                self.define("import functools")
                return f"functools.partial({self.arguments([function, *args], kwargs)})"
            case data.Read(root, path):
                return self.spell(root) + mapping.steps_of(path)
            case data.Missing():
                return "NotImplemented"
            case (
                data.Constant()
                | data.Graph()
                | data.Compiled()
                | data.Launch()
                | data.Program()
                | data.View()
            ):
                return saver_for(value.framework).source(value, self.spell, self.define)
        return repr(value)


def render_test(record: Record, draft: Draft, device: str) -> tuple[str, bytes | None]:
    """The test, and the .npz file that goes beside it if its inputs are too large for literals."""
    source, saved, name = _Source(), draft.saved, identifier(record.header.kernel)
    is_small = sum(values.size for values in draft.values) <= MAX_LITERAL_ELEMENTS
    lines = [] if is_small else ['stored = np.load(__file__.removesuffix(".py") + ".npz")']
    lines.append("arrays = [")
    for given, values in zip(saved.inputs, draft.values, strict=True):
        text = _literal(values, source) if is_small else f"stored[{given.name!r}]"
        saver = saver_for("numpy" if given.place == "numpy" else saved.framework)
        made = saver.array_source(text, given, device, source.define)
        lines.append(textwrap.indent(f"# {given.name}\n{made},", "    "))
    lines.append("]")
    lines += _checking(source, draft, name, device)
    body = "\n".join(lines)
    if device == "emulated":
        body = "with gpuemu.emulate():\n" + textwrap.indent(body, "    ")
    is_decorated = getattr(draft.way.kernel.function, "is_decorated", False)
    text = _TEMPLATE.format(
        seed=format_seed(record.case.seed),
        remark=_RECORDING * draft.way.is_recording,
        imports="\n".join(sorted(source.imports)),
        definitions="\n\n\n".join(
            each.replace("NAME", own) if each.startswith("def NAME") else each
            for each, own in source.definitions.items()
        ),
        name=name,
        counted=record.header.kernel if is_decorated else name + " (backward)" * (saved.gradient is not None),
        body=textwrap.indent(body, "    "),
    )
    return text, None if is_small else _archive(draft)


def _checking(source: _Source, draft: Draft, name: str, device: str) -> list[str]:
    saved, way = draft.saved, draft.way
    op = draft.finding.op
    precision = saved.precision or (op.precision if op and saved.is_twin and way.reference else None)
    settings: dict[str, Any] = {"atol": saved.atol, "rtol": saved.rtol, "precision": precision}
    rest = ", ".join(f"{k}={v!r}" for k, v in {"mode": "raise", "name": name, **settings}.items() if v)
    against, part = "", mapping.steps_of(way.result or "result")
    if isinstance(way.reference, OpCall):
        spelling = way.reference.op
        against = f"gpuemu.load({spelling!r}), " if ":" in spelling.partition("(")[0] else f"{spelling!r}, "
    if isinstance(launch := way.kernel.function, data.Launch) and launch.is_decorated:
        lines = [f"kernel = {source.spell(launch)}  # Its decorator checks it."]
        last = source.call(way.kernel, f"kernel[{launch.grid}]")
    elif isinstance(launch, data.Launch):
        if isinstance(way.reference, Call):
            against = f"reference={source.spell(way.reference.function)}, "
        lines = [f"kernel = gpuemu.validate({against}{rest})({source.spell(launch)})"]
        last = source.call(way.kernel, f"kernel[{launch.grid}]")
    elif isinstance(way.reference, OpCall):
        given = {**way.reference.inputs, **({"inplace": True} if way.reference.inplace else {})}
        given |= {} if way.reference.out is None else {"out": way.reference.out}
        parameters = [f"{each}=None" if each in ("out", "inplace") else each for each in given]
        lines = [f"\n@gpuemu.validate({against}{rest})\ndef kernel({', '.join(parameters)}):"]
        lines.append(f"    return {source.call(way.kernel)}{part}\n")
        last = f"kernel({source.arguments([], given)})"
    elif way.reference is not None:
        lines = [f"\ndef reference(arrays):\n    return {source.call(way.reference)}"]
        lines.append(f"\n@gpuemu.validate(reference=reference, {rest})\ndef kernel(arrays):")
        lines.append(f"    return {source.call(way.kernel)}{part}\n")
        last = "kernel(arrays)"
    else:
        lines = [f"kernel = gpuemu.validate({rest})({source.spell(way.kernel.function)})"]
        last = source.call(way.kernel, "kernel")
    saver = saver_for(saved.framework)
    last = last if saved.gradient is None else saver.backward_source(last)
    mode = saver.mode_source(saved.mode, device)
    return [*lines, f"with {mode}:\n{textwrap.indent(last, '    ')}" if mode else last]


def _literal(values: np.ndarray, source: _Source) -> str:
    if not values.size:
        return f"np.zeros({values.shape})"
    if dtypes.is_float(values.dtype) and not np.isfinite(dtypes.widen(values)).all():
        source.imports["from math import inf, nan"] = None
    return f"np.array({pprint.pformat(literal(values), width=90, compact=True)})"


def _archive(draft: Draft) -> bytes:
    """numpy's files have no bfloat16, and float32 holds every narrower format."""
    arrays: dict[str, Any] = {
        given.name: x.astype(np.float32) if dtypes.is_float(x.dtype) and x.itemsize < 4 else x
        for given, x in zip(draft.saved.inputs, draft.values, strict=True)
    }
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
