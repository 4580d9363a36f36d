"""The study's results: a header, then one JSON line for each unmutated op and each mutant."""

import importlib.metadata
import json
from pathlib import Path

from gpuemu_core.base.errors import UsageError

FORMAT = 2
COMMITTED = Path(__file__).with_name("results.jsonl")
MUTATED_PACKAGES = ("liger-kernel", "fla-core", "torch")


def installed_versions():
    """Without a suffix such as +cpu: those builds have the same headers."""
    return {
        name: importlib.metadata.version(name).partition("+")[0] for name in (*MUTATED_PACKAGES, "triton")
    }


def read(path):
    """The header, and the rows by id. A later row replaces an earlier one, and a torn last line is dropped."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1]
    try:
        header, *rows = (json.loads(line) for line in lines if line.strip())
        version, by_id = header["format"], {row["id"]: row for row in rows}
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path} does not hold results of the mutation study") from None
    if version != FORMAT:
        raise UsageError(f"{path} has format {version}; this study reads format {FORMAT}")
    return header, by_id


def resume(path, seed, iterations):
    """The rows so far, with the file ready for more."""
    header = {"format": FORMAT, "versions": installed_versions(), "seed": seed, "iterations": iterations}
    rows = {}
    if path.exists():
        stored, rows = read(path)
        if stored != header:
            raise UsageError(f"{path} was measured with {json.dumps(stored)}; name a new file")
    write(path, header, rows)
    return rows


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text("".join(json.dumps(row) + "\n" for row in (header, *rows.values())))
    unfinished.replace(path)


def append(path, row):
    """One short write, so that processes can share the file."""
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")
