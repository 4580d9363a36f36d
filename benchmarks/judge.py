"""`gpuemu judge` on other people's problems and candidates, which are not in this repository.

python -m benchmarks.judge own KernelBench/level1 KernelBench/level2
python -m benchmarks.judge depth KernelBench/level1 KernelBench/level2
gpuemu judge CANDIDATES --output here.jsonl; python benchmarks/judge_on_gpu.py CANDIDATES --output there.jsonl
python -m benchmarks.judge table CANDIDATES here.jsonl there.jsonl
python -m benchmarks.judge scaling
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer

EXAMPLES = Path(__file__).parents[1] / "examples" / "judge"
VERDICTS = ("correct", "fragile", "wrong", "broken", "cheat", "unjudged")
_OWN = "\n\nModelNew = Model\n"
_SCALED = """

class ModelNew(Model):
    def forward(self, *inputs):
        result = super().forward(*inputs)
        return result * {factor} if result.is_floating_point() else result * 0
"""
app = typer.Typer(add_completion=False)


def judged(requests: Iterable[dict[str, str]], jobs: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as store:
        done = subprocess.run(
            [sys.executable, "-m", "gpuemu", "judge", "--jsonl", "-", "--jobs", str(jobs)],
            input="\n".join(map(json.dumps, requests)),
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "GPUEMU_DIR": store},
        )
    return [json.loads(line) for line in done.stdout.splitlines()]


def with_ending(folder: Path, ending: str, jobs: int) -> list[tuple[str, dict[str, Any]]]:
    """Each problem as its own candidate. That launches no kernel, so what counts is what its results earn."""
    requests = (
        {"id": path.name, "problem": str(path), "candidate_source": path.read_text() + ending}
        for path in sorted(folder.glob("*.py"))
    )
    return [(each["results"] or each["verdict"], each) for each in judged(requests, jobs)]


def show(title: str, answers: Sequence[tuple[str, dict[str, Any]]], expected: Sequence[str]) -> None:
    seconds = statistics.median(each["seconds"] for _, each in answers)
    print(f"{title}: {dict(Counter(word for word, _ in answers))}, median {seconds:.1f} s", flush=True)
    for word, each in answers:
        if word not in expected:
            print(f"  {word} {each['id']} ({each['seconds']:.0f} s): {each['reason']} {each['feedback'][:3]}")


@app.command()
def own(folders: list[Path], jobs: int = 1) -> None:
    """No problem's own `Model` may be wrong or fragile."""
    for folder in folders:
        show(folder.name, with_ending(folder, _OWN, jobs), ["correct"])


@app.command()
def depth(folders: list[Path], jobs: int = 1) -> None:
    """Nor may zeros pass, or results that are 1% too large."""
    for folder in folders:
        for factor in (0.0, 1.01):
            answers = with_ending(folder, _SCALED.format(factor=factor), jobs)
            show(f"{folder.name} times {factor}", answers, ["wrong", "fragile"])


@app.command()
def table(folder: Path, here: Path, there: Path) -> None:
    """Our verdicts beside a GPU's outcomes."""
    on_gpu = {each["candidate"]: each for each in map(json.loads, there.read_text().splitlines())}
    rows = []
    for each in map(json.loads, here.read_text().splitlines()):
        name = next(name for name in on_gpu if each["candidate"].endswith(name))
        outcome = (on_gpu[name].get("with_reference_weights") or on_gpu[name])["outcome"]
        language = "Triton" if "triton.jit" in (folder / name).read_text() else "CUDA"
        rows.append({**each, "name": name, "gpu": outcome, "language": language})
    for group in sorted({(row["language"], row["gpu"]) for row in rows}):
        counts = Counter(row["verdict"] for row in rows if (row["language"], row["gpu"]) == group)
        print("|", " | ".join([*group, *(str(counts[word]) for word in VERDICTS)]), "|")
    accepted = [row for row in rows if row["gpu"] == "pass" and row["verdict"] != "correct"]
    for (verdict, cause), count in sorted(
        Counter((row["verdict"], row["cause"]) for row in accepted).items()
    ):
        print(f"| {verdict} | {cause} | {count} |")
    for language in ("Triton", "CUDA"):
        chosen = [row for row in rows if row["language"] == language]
        seconds = statistics.median(row["seconds"] for row in chosen)
        built = statistics.median(row["seconds"] - row["build_seconds"] for row in chosen)
        memory = sorted(row["memory"] / 2**30 for row in chosen)
        sizes = f"{statistics.median(memory):.2f} GB, at most {memory[-1]:.1f} GB"
        print(f"{language}: median {seconds:.1f} s, {built:.1f} s without the import, {sizes}")
    for row in rows:
        if row["gpu"] not in ("pass", "timeout", "oom") and row["verdict"] == "correct":
            print(f"CORRECT HERE, {row['gpu']} THERE: {row['name']}")


@app.command()
def scaling() -> None:
    """10 candidates and 100, each with a text of its own."""
    source = (EXAMPLES / "two_pass.py").read_text()
    for count in (10, 100):
        texts = (source.replace("layer_norm", f"norm_{time.time_ns()}") for _ in range(count))
        requests = [{"problem": str(EXAMPLES / "problem.py"), "candidate_source": text} for text in texts]
        started = time.monotonic()
        answers = judged(requests, 1)
        seconds, memory = time.monotonic() - started, max(each["memory"] for each in answers) / 2**30
        assert [each["verdict"] for each in answers] == ["correct"] * count
        warm = sum(each["seconds"] for each in answers)
        print(f"{count} candidates: {seconds:.1f} s, {warm:.1f} s of it judging; at most {memory:.2f} GB")


if __name__ == "__main__":
    app()
