"""A folder of cases: writing it, and judging the outputs that a program left in it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuemu_core.base.errors import BrokenReference, UsageError, unknown
from gpuemu_core.base.files import read_text, write_atomically
from gpuemu_core.base.settings import parse_document, read_json
from gpuemu_core.exchange import arrays, judging, rejections, tasks
from gpuemu_core.exchange.external_op import ExternalOp, conventions_of, is_registered, prepare
from gpuemu_core.exchange.tasks import FORMAT, Slot, Task
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.cases import Header
from gpuemu_core.model.op import Op
from gpuemu_core.model.options import Options
from gpuemu_core.model.scope import DTYPE
from gpuemu_core.model.verdict import Verdict, inconclusive
from gpuemu_core.ops import find_op, resolve_op
from gpuemu_core.run.gaps import asked_for, gap_case, gap_numbers
from gpuemu_core.store import tensors
from gpuemu_core.store.failures import Store

MANIFEST = "cases.json"
ENCODINGS = ("safetensors", "npy", "bin")
MAX_CASES = 10_000
_FACTS, _REFUSAL = "case.txt", "rejected.txt"
_GENERATION = ("iterations", "seed", "dtypes", "strategy", "dims", "constraints")


@dataclass(frozen=True)
class Manifest:
    op: str
    signature: str
    registered: bool  # False for a user's own op, which may share a built-in's name
    options: Mapping[str, Any]  # how the cases were drawn; how strictly to judge is never the folder's to say
    vary: tuple[str, ...]
    cases: tuple[Task, ...]
    asked: Mapping[str, tuple[int | str, ...]] | None = None  # Older folders do not say.


def write_cases(
    external: ExternalOp,
    folder: Path,
    encoding: str = "safetensors",
    step: Callable[[], object] = lambda: None,
) -> list[Task]:
    op, encoding = external.op, _encoding(encoding)
    if external.options.iterations > MAX_CASES:
        raise UsageError(f"a folder holds at most {MAX_CASES:,} cases")
    written: list[Task] = []
    asked = asked_for(op, external.options)
    try:
        if folder.exists() and any(folder.iterdir()):
            # Outputs of earlier cases would be judged against these inputs.
            raise UsageError(f"{folder} is not empty; remove it, or choose another with --out")
        drawn = (tasks.case_of(external, seed) for seed in tasks.seeds_of(external))
        for index, case in enumerate(
            itertools.chain(drawn, _for_gaps(replace(external, asked=asked), written))
        ):
            written.append(tasks.task_of(external, case))
            _write_case(_place(folder, index), written[-1].facts(op), tasks.arrays_of(case.inputs), encoding)
            step()
        options = {name: value for name, value in external.options.to_json().items() if name in _GENERATION}
        document = {
            "format": FORMAT,
            "op": op.spelling,
            "signature": op.signature,
            "registered": is_registered(op),
            "options": {**options, "iterations": len(written)},
            "vary": sorted(conventions_of(op) - op.omitted),
            "cases": [task.to_json() for task in written],
            "asked": asked,
        }
        # Last, so that an interrupted run leaves nothing that could be checked.
        write_atomically(folder / MANIFEST, json.dumps(document, allow_nan=False))
    except OSError as error:
        raise UsageError(f"cannot write cases to {folder}: {error.strerror}") from None
    return written


def _for_gaps(external: ExternalOp, written: Sequence[Task]) -> Iterator[Case]:
    """A case for each dtype and size that was asked for and not drawn. The caller adds each to `written`."""
    op, header = external.op, replace(external.header(), dtypes=external.asked.get(DTYPE, ()))
    done = {index: judging.case_result(op, task, Verdict("pass")) for index, task in enumerate(written)}
    for number in gap_numbers(header, done):
        yield tasks.as_files(gap_case(op, external.options, header, number, {}))
        done[number] = judging.case_result(op, written[-1], Verdict("pass"))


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
    path = _folder(given) / MANIFEST
    if not path.is_file():
        advice = (
            "judge your own files with --input and --output"
            if given.is_file()
            else "`gpuemu cases` makes one"
        )
        raise UsageError(f"{given} is not a folder with a {MANIFEST}; {advice}")
    manifest = parse_document(Manifest, read_json(path), path, FORMAT)
    if len(manifest.cases) != (count := manifest.options.get("iterations")):
        raise UsageError(f"{path} is damaged: it lists {len(manifest.cases)} of its {count} cases")
    return manifest


def op_for(manifest: Manifest, named: Op | None, options: Options) -> ExternalOp:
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
    drawn = Options.parse({**options.to_json(), **{name: manifest.options.get(name) for name in _GENERATION}})
    external = prepare(op, drawn, vary=[name for name in manifest.vary if name not in op.pinned])
    return replace(external, asked=manifest.asked or external.asked)


def check_cases(
    external: ExternalOp,
    given: Path,
    manifest: Manifest,
    header: Header,
    step: Callable[[], object] = lambda: None,
) -> judging.Checked:
    results, missing, store = [], 0, Store()
    for index, task in enumerate(manifest.cases):
        try:
            results.append(
                judging.keep(store, header, _judge_case(external, task, _place(_folder(given), index)))
            )
        except BrokenReference:
            raise
        except UsageError as reason:  # The case's files are absent or cannot be used.
            results.append(judging.case_result(external.op, task, inconclusive(str(reason))))
            missing += 1
        step()
    return judging.Checked(header, results, missing=missing)


def _folder(given: Path) -> Path:
    return given.parent if given.name == MANIFEST else given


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


def _judge_case(external: ExternalOp, task: Task, place: Path) -> judging.Judged:
    op = external.op
    said = rejections.observed(read_text(place / _REFUSAL)) if (place / _REFUSAL).is_file() else None
    crashed = said is not None and said.error is not None
    slots = {param.name: task.outputs.get(param.name) for param in op.outputs}
    found = {} if crashed else _read_side(place, "outputs", slots)
    if not found and said is None:
        raise UsageError(f"no output in {place}")
    given = _read_inputs(external, task, place)
    # Conventions that --op names win over the defaults that were written.
    task = replace(task, scalars={**task.scalars, **op.overrides})
    inputs = judging.complete_inputs(op, given, task.scalars)
    if said is not None and not found:  # A refusal cannot hide an output that exists.
        return judging.judge_observed(external, task, inputs, said)
    return judging.judge_task(external, task, inputs, judging.ordered_outputs(op, found, place))


def _read_inputs(external: ExternalOp, task: Task, place: Path) -> dict[str, np.ndarray]:
    slots = {param.name: task.inputs[param.name] for param in external.op.inputs if param.name in task.inputs}
    found = _read_side(place, "inputs", slots)
    inputs = {n: arrays.as_meant(found[n], [slot.dtype], n) for n, slot in slots.items() if n in found}
    if tasks.checksum({**task.scalars, **inputs}) != task.checksum:
        raise UsageError(f"the inputs in {place} are {'not those that were written' if found else 'missing'}")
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
        raise UsageError(f"{place} holds {listed}; remove what is stale")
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
            raise UsageError(f"{path} is not a .npy file")
    return found
