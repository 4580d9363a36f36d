"""A folder of cases: writing it, and judging the outputs that a program left in it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.base.errors import BrokenReference, UsageError, one_line, unknown
from gpuemu_core.base.files import read_text, write_atomically
from gpuemu_core.exchange import arrays, judging, tasks
from gpuemu_core.exchange.external_op import Terms, agree, conventions_of, is_registered
from gpuemu_core.exchange.tasks import FORMAT, Slot, Task
from gpuemu_core.model.cases import CaseResult, Header
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options
from gpuemu_core.ops import find_op, resolve_op
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Store

MANIFEST = "cases.json"
ENCODINGS = ("safetensors", "npy", "bin")
MAX_CASES = 10_000
_FACTS, _REFUSAL = "case.txt", "rejected.txt"
_MAX_REASON = 300
_GENERATION = ("iterations", "seed", "dtypes", "strategy")


@dataclass(frozen=True)
class Manifest:
    folder: Path
    op: str
    signature: str
    registered: bool  # False for a user's own op, which may share a built-in's name
    options: Mapping[str, Any]  # how the cases were drawn; how strictly to judge is never the folder's to say
    vary: Sequence[str]
    tasks: Sequence[Task]


class _Missing(Exception):
    """The case's files are absent or cannot be used."""


def write_cases(
    terms: Terms, folder: Path, encoding: str = "safetensors", step: Callable[[], object] = lambda: None
) -> list[Task]:
    op, encoding = terms.op, _encoding(encoding)
    if terms.options.iterations > MAX_CASES:
        raise UsageError(f"a folder holds at most {MAX_CASES:,} cases")
    written = []
    try:
        if folder.exists() and any(folder.iterdir()):
            # Outputs of earlier cases would be judged against these inputs.
            raise UsageError(f"{folder} is not empty; remove it, or choose another with --out")
        for index, seed in enumerate(tasks.seeds_of(terms)):
            case = tasks.case_of(terms, seed)
            written.append(tasks.task_of(terms, case))
            _write_case(_place(folder, index), written[-1].facts(op), tasks.arrays_of(case.inputs), encoding)
            step()
        document = {
            "format": FORMAT,
            "op": op.spelling,
            "signature": op.signature,
            "registered": is_registered(op),
            "options": {
                name: value for name, value in terms.options.to_json().items() if name in _GENERATION
            },
            "vary": sorted(conventions_of(op) - op.omitted),
            "cases": [task.to_json() for task in written],
        }
        # Last, so that an interrupted run leaves nothing that could be checked.
        write_atomically(folder / MANIFEST, json.dumps(document, allow_nan=False))
    except OSError as error:
        raise UsageError(f"cannot write cases to {folder}: {error.strerror}") from None
    return written


def instructions(task: Task, encoding: str) -> str:
    def files(side: str, names: Iterable[str]) -> str:
        if (suffix := _encoding(encoding)) == "safetensors":
            return f"{side}.safetensors ({', '.join(names)})"
        return ", ".join(f"{side}/{name}.{suffix}" for name in names)

    return (
        f"In each subfolder, read {files('inputs', task.inputs)} and write {files('outputs', task.outputs)}; "
        f"{_FACTS} gives shapes, dtypes and scalars"
    )


def read_manifest(given: Path) -> Manifest:
    path = given if given.name == MANIFEST else given / MANIFEST
    if not path.is_file():
        advice = (
            "judge your own files with --input and --output"
            if given.is_file()
            else "`gpuemu cases` makes one"
        )
        raise UsageError(f"{given} is not a folder with a {MANIFEST}; {advice}")
    text = read_text(path)
    try:
        document = json.loads(text)
        version = document["format"]
        if version == FORMAT:
            listed = [Task.from_json(case) for case in document["cases"]]
            options = {name: document["options"][name] for name in _GENERATION}
            if len(listed) != options["iterations"]:
                raise ValueError(f"it lists {len(listed)} of its {options['iterations']} cases")
            op, signature, vary = str(document["op"]), str(document["signature"]), document["vary"]
            return Manifest(
                path.parent,
                op,
                signature,
                document["registered"] is True,
                options,
                list(map(str, vary)),
                listed,
            )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise UsageError(f"{path} is damaged: {one_line(error)}") from None
    raise UsageError(f"{path} has format {version!r}; this gpuemu reads {FORMAT}, so upgrade it")


def terms_for(manifest: Manifest, named: Op | None, options: Options) -> Terms:
    """A folder may have come from anywhere, so it can name a registered op and never a file to import."""
    name = manifest.op.partition("(")[0]
    op = named
    if op is None:
        if not manifest.registered or find_op(name) is None:
            raise UsageError(f"these cases are for the op {name!r}; say where it is with --op file.py:op")
        op = resolve_op(manifest.op)
    # A built-in may since have gained an optional argument.
    if op.signature != manifest.signature and not (manifest.registered and op.name == name):
        raise UsageError(f"these cases are for {manifest.signature}, not for {op.signature}")
    drawn = Options.parse({**options.to_json(), **manifest.options})
    return agree(op, drawn, vary=[name for name in manifest.vary if name not in op.pinned])


def check_cases(
    terms: Terms,
    manifest: Manifest,
    header: Header,
    store: Store,
    step: Callable[[], object] = lambda: None,
) -> judging.Checked:
    results, missing = [], 0
    for index, task in enumerate(manifest.tasks):
        try:
            results.append(_check_case(terms, task, _place(manifest.folder, index), header, store))
        except _Missing as reason:
            results.append(judging.unjudged(terms.op, task, str(reason)))
            missing += 1
        step()
    return judging.Checked(header, results, missing=missing)


def _encoding(given: str) -> str:
    name = given.strip().lower().removeprefix(".")
    if name not in ENCODINGS:
        raise unknown("format", given, ENCODINGS)
    return name


def _place(folder: Path, index: int) -> Path:
    """By position, so that nothing in a manifest becomes a path."""
    return folder / f"{index:04d}"


def _write_case(
    place: Path, facts: Mapping[str, str], inputs: Mapping[str, np.ndarray], encoding: str
) -> None:
    place.mkdir(parents=True)
    (place / _FACTS).write_bytes("".join(f"{key}={value}\n" for key, value in facts.items()).encode())
    if encoding == "safetensors":
        (place / "inputs.safetensors").write_bytes(tensors.encode(inputs, facts))
        return
    for side in ("inputs", "outputs"):
        (place / side).mkdir()
    for name, values in inputs.items():
        content = arrays.encode_npy(values) if encoding == "npy" else values.tobytes()
        (place / "inputs" / f"{name}.{encoding}").write_bytes(content)


def _check_case(terms: Terms, task: Task, place: Path, header: Header, store: Store) -> CaseResult:
    op = terms.op
    try:
        found = _read_side(place, "outputs", {p.name: task.outputs.get(p.name) for p in op.outputs})
        # An output that exists is judged, whatever the program said about it.
        if not found and (place / _REFUSAL).is_file():
            reason = " ".join(read_text(place / _REFUSAL).split())[:_MAX_REASON]
            return judging.unjudged(op, task, reason or "the program gave no reason", rejected=True)
        if not found:
            raise _Missing(f"no output in {place}")
        outputs = judging.ordered_outputs(op, found, place)
        given = _read_inputs(terms, task, place)
        # Conventions that --op names win over the defaults that were written.
        task = replace(task, scalars={**task.scalars, **op.overrides})
        inputs = judging.complete_inputs(op, given, task.scalars)
        judged = judging.judge_task(terms, task, inputs, outputs)
    except BrokenReference:
        raise
    except UsageError as error:
        raise _Missing(str(error)) from None
    return judging.keep_or_warn(store, header, judged)


def _read_inputs(terms: Terms, task: Task, place: Path) -> dict[str, np.ndarray]:
    slots = {param.name: task.inputs[param.name] for param in terms.op.inputs if param.name in task.inputs}
    found = _read_side(place, "inputs", slots)
    inputs = {n: arrays.as_meant(found[n], [slot.dtype], n) for n, slot in slots.items() if n in found}
    if tasks.checksum({**task.scalars, **inputs}) != task.checksum:
        raise _Missing(f"the inputs in {place} are {'not those that were written' if found else 'missing'}")
    return inputs


def _read_side(place: Path, side: str, slots: Mapping[str, Slot | None]) -> dict[str, np.ndarray]:
    """From `SIDE.safetensors`, `.npz` or `.npy`, or from `SIDE/NAME.npy` or `.bin` for the op's names."""
    stems = (side, side.removesuffix("s"))
    whole = [place / f"{stem}.{suffix}" for stem in stems for suffix in ("safetensors", "npz", "npy")]
    sources = [(None, path) for path in whole] + [
        (name, place / side / f"{name}.{suffix}") for name in slots for suffix in ("npy", "bin")
    ]
    present = [(name, path) for name, path in sources if path.exists()]
    names = [name for name, _ in present]
    if len(present) > 1 and (None in names or len(set(names)) < len(names)):
        listed = " and ".join(str(path.relative_to(place)) for _, path in present)
        raise _Missing(f"{place} holds {listed}; remove what is stale")
    found = {}
    for name, path in present:
        content = arrays.read_bytes(path)
        if name is None:
            return arrays.decode(content, path)
        if path.suffix == ".bin" and (slot := slots[name]) is not None:
            found[name] = arrays.decode_raw(content, path, slot.shape, slot.dtype)
        elif (values := arrays.decode(content, path).get(arrays.UNNAMED)) is not None:
            found[name] = values
        else:
            raise _Missing(f"{path} is not a .npy file")
    return found
