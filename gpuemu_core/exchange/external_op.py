"""An op as a program in another language takes it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuemu_core.adapters import adapter_for
from gpuemu_core.adapters.detect import detect_framework
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.versions import base_versions
from gpuemu_core.model.cases import EXTERNAL, Header
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options, parse_dims
from gpuemu_core.model.scope import DTYPE
from gpuemu_core.ops import find_op
from gpuemu_core.plugin.adapter import Adapter
from gpuemu_core.run.tolerances import calibrated, with_tolerances

MAX_NAME = 200


@dataclass(frozen=True)
class ExternalOp:
    op: Op
    adapter: Adapter  # runs the reference
    options: Options
    asked: Mapping[str, Sequence[Any]]  # what must be judged for a pass; see model/scope.py

    def header(self, kernel: str | None = None, ran_on: str | None = None) -> Header:
        """It names nothing to import: a record that travels must not choose what its reader runs."""
        for what, text in (("kernel's name", kernel), ("device's name", ran_on)):
            if text is not None and not 0 < len(text) <= MAX_NAME:
                raise UsageError(f"the {what} must have 1 to {MAX_NAME} characters")
        return Header(
            kernel=kernel or self.op.name,
            op=self.op.spelling,
            signature=self.op.signature,
            framework=EXTERNAL,
            device=EXTERNAL,
            device_name=ran_on or "program",
            options=self.options.to_json(),
            op_target=self.op.spelling if is_registered(self.op) else "",
            versions=base_versions(),
            dtypes=self.op.dtypes,
            asked=self.asked,
        )


def prepare(op: Op, options: Options, *, without: Sequence[str] = (), vary: Sequence[str] = ()) -> ExternalOp:
    """Optional scalars keep their defaults unless they are in `vary`: nothing shows which a program reads."""
    conventions = conventions_of(op)
    varied = _chosen("convention", vary, conventions & op.domains.keys() - op.pinned)
    dropped = _chosen("optional array", without, {p.name for p in op.inputs if p.optional and p.is_array})
    if options.dims or options.constraints:
        op = op.narrowed(parse_dims(options.dims or {}), options.constraints or ())
    op = with_tolerances(op, atol=options.atol, rtol=options.rtol, precision=options.precision)
    op = calibrated(op, options.calibration) if options.calibration else op
    op = op.changed(
        dtypes=options.dtypes or op.dtypes,
        layouts=("contiguous",),
        omitted=frozenset(dropped | conventions - varied),
    )
    framework = "numpy" if op.builtin else options.framework or detect_framework(op.reference or op)
    return ExternalOp(op, adapter_for(framework), options, {DTYPE: options.dtypes or ()})


def conventions_of(op: Op) -> set[str]:
    return {p.name for p in op.inputs if p.optional and not p.is_array and p.name not in op.smallest}


def is_registered(op: Op) -> bool:
    """Whether its name alone finds it: a built-in, or an installed plugin's."""
    known = find_op(op.name)
    return known is not None and known.reference is op.reference and known.signature == op.signature


def _chosen(what: str, given: Sequence[str], valid: Iterable[str]) -> set[str]:
    names = {name for text in given for name in re.split(r"[\s,]+", text) if name}
    for name in sorted(names - set(valid)):
        raise unknown(what, name, valid)
    return names
