"""Storing a live failure. Its tensors are users' data, so they are left out unless snapshots are switched on."""

from __future__ import annotations

import contextlib
import hashlib
import math
import platform
import shlex
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.adapters import adapter_for
from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.base.versions import base_versions
from gpuemu_core.infer.calls import same_bits
from gpuemu_core.live.checks import Check, Finding
from gpuemu_core.live.log_lines import REPLAY, clipped
from gpuemu_core.live.privacy import without_values
from gpuemu_core.live.saved.calls import Saving
from gpuemu_core.live.saved.names import is_defined_on_import, source_of
from gpuemu_core.model.binding import bind_sizes, case_dtypes
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.layouts import Layout
from gpuemu_core.model.options import Options
from gpuemu_core.model.parameters import parameters_of
from gpuemu_core.model.saved import parse, to_text
from gpuemu_core.model.seeds import format_seed
from gpuemu_core.model.signature import LEADING, leading_rank
from gpuemu_core.oracle.compare import rejudge
from gpuemu_core.plugin.live import Form
from gpuemu_core.project import targets
from gpuemu_core.store import failures
from gpuemu_core.store.failures import Record, Store

MOST_PER_KERNEL = 16  # in one process
_MOST_FILES = 2000  # in the store, whoever wrote them
_MOST_SHOWN, _LONGEST_NAME = 8, 40


def describe_call(forms: Mapping[str, Form], scalars: Mapping[str, Any]) -> str:
    parts = [
        f"{clipped(name, _LONGEST_NAME)}={form.dtype}{list(form.shape)}"
        + f" strides {list(form.strides or ())}" * _is_strided(form)
        for name, form in forms.items()
    ]
    more = [f"and {len(parts) - _MOST_SHOWN} more arrays"] * (len(parts) > _MOST_SHOWN)
    return ", ".join([*parts[:_MOST_SHOWN], *more, *(f"{name}={value!r}" for name, value in scalars.items())])


def identity_of(finding: Finding, forms: Mapping[str, Form], scalars: Mapping[str, Any]) -> str:
    return f"{finding.verdict.kind} {describe_call(forms, scalars)}"


def store_failure(
    finding: Finding,
    forms: Mapping[str, Form],
    scalars: Mapping[str, Any],
    *,
    name: str,
    target: str | None,
    op_target: str | None,
    snapshot_bytes: int,
    saving: Saving | str | None,
) -> tuple[Path, str]:
    """The record's path, and what the log says of replaying it. Raises OSError if the store cannot take it.

    `saving` is the call, or why it could not be saved, or None if `target` is enough to run it again.
    """
    store = Store()
    existing = store.paths()
    if len(existing) >= _MOST_FILES:
        raise OSError(f"{store.folder} already holds {_MOST_FILES} failures")
    # The same class of call gets the same seed, so that a fleet's processes write one file between them.
    identity = f"{name} {identity_of(finding, forms, scalars)}"
    seed = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:8]) >> 2
    room = snapshot_bytes and snapshot_bytes - _used(existing)
    arrays = _snapshot(finding) if room > 0 else {}
    if (room := room - sum(array.nbytes for array in arrays.values())) < 0:
        arrays = {}
    call = None
    if isinstance(saving, Saving):
        try:
            call = to_text(saving.saved)
            parse(call, "its record")
            arrays |= _arguments(saving, finding, room) if arrays else {}
        except (UsageError, UnicodeError) as error:
            call, saving = None, one_line(error)
        else:
            saving = saving.doubt
    if arrays:
        judged = {n: finding.inputs[n].shape for n in forms if isinstance(finding.inputs.get(n), np.ndarray)}
        forms = {n: replace(form, shape=judged.get(n, form.shape)) for n, form in forms.items()}
    header = _header(finding, forms, name, target, op_target)
    replay = f"gpuemu reproduce {format_seed(seed)}"
    if set(store.paths(seed)) - {store.path_for(header, seed)}:
        replay += f" --kernel {shlex.quote(target or name)}"
    comparison = finding.verdict.comparison if arrays else None
    if isinstance(saving, str) and not (comparison and rejudge(comparison).status == "fail"):
        kept = "GPUEMU_SNAPSHOTS=1 would keep its output"
        note = f"stored as {format_seed(seed)}, but it cannot be run again: {saving}"
        note, replay = note + f"; {kept}" * (not snapshot_bytes and bool(finding.verdict.comparison)), ""
    else:
        note = REPLAY + replay
    sizes, dtype = _sizes_and_dtype(finding, forms, scalars)
    case = CaseResult(
        seed=seed,
        status="fail",
        verdict=replace(finding.verdict, comparison=None)
        if arrays
        else without_values(finding.verdict, forms),
        dtype=dtype,
        shapes={name: form.shape for name, form in forms.items()},
        sizes=sizes,
        scalars=scalars,
        layouts={name: "strided" for name, form in forms.items() if _is_strided(form)},
        replay=replay or None,
    )
    recipe = {"sizes": sizes if leading_rank(sizes) else {**sizes, LEADING: []}, "dtype": dtype, "seed": seed}
    placements = {
        name: Layout(form.shape, form.strides)
        for name, form in forms.items()
        if form.strides is not None and min(form.strides, default=0) >= 0
    }
    return store.save(Record(header, case, recipe, placements, origin="live", call=call), arrays), note


def is_flat(kernel: Any, finding: Finding, check: Check) -> bool:
    """Whether a signature can spell the call, as a campaign needs."""
    if finding.op is None or finding.op.reference is not None:
        return finding.op is not None
    parameters = parameters_of(kernel) or []
    required = {each.name for each in parameters if each.default is each.empty}
    return required <= {*check.forms, *check.scalars} <= {each.name for each in parameters}


def spell_kernel(kernel: Any, module: str, name: str) -> str | None:
    """The target that loads the kernel in another process. A method has none: it needs an instance."""
    home = sys.modules.get(module)
    script = sys.modules.get("__main__")
    target = targets.spell(kernel, [home, script]) if "." not in name else None
    source, _, path = (target or "").rpartition(":")
    return (
        None if script and source == source_of(script) and not is_defined_on_import(script, path) else target
    )


def _header(
    finding: Finding, forms: Mapping[str, Form], name: str, target: str | None, op_target: str | None
) -> Header:
    adapter, op = adapter_for(finding.framework), finding.op
    device = next((form.device for form in forms.values() if form.device != "cpu"), "cpu").partition(":")[0]
    return Header(
        kernel=name,
        op=op.spelling if op else name,
        signature=op.signature if op else "",
        framework=adapter.name,
        device=device,
        device_name=adapter.describe_device(device) if device == "cuda" else platform.machine(),
        options=Options(grad=finding.verdict.kind == "gradient").to_json(),
        target=target,
        op_target=op_target,
        source_hash=targets.source_hash(target),
        versions={**base_versions(), **adapter.versions()},
    )


def _sizes_and_dtype(
    finding: Finding, forms: Mapping[str, Form], scalars: Mapping[str, Any]
) -> tuple[dict[str, int], str]:
    names = [form.dtype for form in forms.values()]
    op, dtype = finding.op, next(filter(dtypes.is_float, names), next(iter(names), "float32"))
    if op is None or not op.smallest:
        return {}, dtype
    values = {**dict.fromkeys(param.name for param in op.inputs), **scalars, **forms}
    return bind_sizes(op, values), next(iter(case_dtypes(op, finding.inputs)), dtype)


def _snapshot(finding: Finding) -> dict[str, np.ndarray]:
    arrays = {failures.INPUT + n: v for n, v in finding.inputs.items() if isinstance(v, np.ndarray)}
    arrays |= {failures.OUTPUT + name: values for name, values in finding.outputs.items()}
    return arrays | failures.comparison_arrays(finding.verdict.comparison)


def _arguments(saving: Saving, finding: Finding, room: int) -> dict[str, np.ndarray]:
    """The saved call's inputs that the snapshot lacks. Weights come last, and only as far as there is room."""
    arrays = {}
    for given, slot in sorted(
        zip(saving.saved.inputs, saving.slots, strict=True), key=lambda x: x[0].is_weight
    ):
        judged = finding.inputs.get(given.name)
        is_whole = getattr(judged, "shape", None) == given.shape
        nbytes = math.prod(given.shape) * dtypes.to_numpy(given.dtype).itemsize
        if nbytes > room or not (slot.fetch or is_whole):
            continue
        values = slot.fetch() if slot.fetch else np.asarray(judged)
        if not (isinstance(judged, np.ndarray) and is_whole and same_bits(judged, values)):
            arrays[failures.ARGUMENT + given.name], room = values, room - nbytes
    return arrays


def _used(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError, UsageError):
            total += path.stat().st_size * (failures.read_record(path).origin == "live")
    return total


def _is_strided(form: Form) -> bool:
    step = 1
    for size, stride in zip(reversed(form.shape), reversed(form.strides or ()), strict=False):
        if size > 1 and stride != step:
            return True
        step *= size
    return False
