"""From a device's rows to its committed record."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.corpus.catalogue import BY_NAME
from benchmarks.corpus.plan import FIXED
from benchmarks.studies import Row, Task

FORMAT = 2
_RESULTS = Path(__file__).with_name("results")
PATHS = {"emulated": _RESULTS / "emulated.json", "cuda": _RESULTS / "gpu.json"}

Record = Mapping[str, Any]


def published() -> dict[str, Record]:
    return {device: json.loads(path.read_text()) for device, path in PATHS.items() if path.exists()}


def summarise(rows: Mapping[Task, Row], seed: int) -> Record:
    """A fault keeps a letter for each case of each campaign, and a control only its counts."""
    parts: dict[str, Any] = {name: {} for name in ("findings", "shared", "samples", "one_shape", "alarms")}
    faults, controls, fixed = defaultdict(list), defaultdict(Counter), defaultdict(dict)
    order, versions, places = list(BY_NAME), {}, Counter[str]()
    for task in sorted(rows, key=lambda task: (order.index(task[1]), task[2], task[0])):
        (part, name, campaign), row = task, rows[task]
        if part == "one_shape":
            parts["one_shape"][name] = [rule for rule in FIXED if row[rule]]
            continue
        versions |= row["versions"]
        places[row["place"]] += BY_NAME[name].framework == "torch"
        for number, alarm in enumerate(row["alarms"], 1):
            parts["alarms"][f"{name} {part} {campaign} {number}"] = alarm
        if part in FIXED:
            fixed[name][part] = row["letters"]
        elif part == "shared":
            parts["shared"][name] = " ".join(map("".join, zip(row["marks"], row["letters"], strict=True)))
            parts["samples"][name] = row["sample"]
        elif BY_NAME[name].fault:
            faults[name].append(row["letters"])
            parts["findings"][name] = parts["findings"].get(name) or row["finding"]
        else:
            controls[name].update([*row["letters"], "campaigns"])
    return {
        "format": FORMAT,
        "seed": seed,
        "place": places.most_common(1)[0][0] if places else "",
        "versions": versions,
        "cpu_minutes": round(sum(row["seconds"] for row in rows.values()) / 60),
        "faults": dict(faults),
        "controls": {name: dict(sorted(counts.items())) for name, counts in controls.items()},
        "fixed": dict(fixed),
        **parts,
    }
