"""Times this tree's campaigns against the release's, and prints the tables of docs/speed.md.

python -m benchmarks.campaign_speed [--write] [--long 10000] [--seed 0] [KERNEL ...]
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.campaign_speed.trees import HERE, RELEASE, ROOT, Tree, both_trees

SIDE, PAGE = str(HERE / "side.py"), ROOT / "docs/speed.md"


@dataclass(frozen=True)
class Campaign:
    label: str
    target: str
    op: str
    grad: bool = False
    seed: int = 0
    seeds: Sequence[int] = ()  # of its cases, once the release has dealt them

    @property
    def flags(self) -> list[str]:
        return [self.target, "--op", self.op, "--seed", str(self.seed), "--json", *["--grad"] * self.grad]


CAMPAIGNS = {
    "silu": Campaign("SiLU", "subjects.py:silu", "silu"),
    "softmax": Campaign("Softmax", "subjects.py:softmax", "softmax"),
    "layernorm": Campaign("Layer norm, with gradients", "subjects.py:layernorm", "layernorm", grad=True),
    "matmul": Campaign("Matmul", "subjects.py:matmul", "matmul"),
    "attention": Campaign("Flash attention", "flash_attention.py:flash_attention", "flash_attention"),
    "gelu_buggy": Campaign("GELU, buggy", "subjects.py:gelu_buggy", "gelu"),
    "rmsnorm_buggy": Campaign("RMS norm, buggy", "subjects.py:rmsnorm_buggy", "rmsnorm"),
    "attention_buggy": Campaign(
        "Flash attention, buggy", "flash_attention.py:flash_attention_buggy", "flash_attention"
    ),
}


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def ratios(campaigns: Sequence[Campaign], seconds: Sequence[Sequence[float]]) -> str:
    """Each row of `seconds` has the release's, then this tree's on one core and on two."""
    rows = [
        [each.label, f"{old:.2f} s", *(cell for new in now for cell in (f"{new:.2f} s", f"{old / new:.1f}×"))]
        for each, (old, *now) in zip(campaigns, seconds, strict=True)
    ]
    means = [statistics.geometric_mean(row[0] / row[at] for row in seconds) for at in (1, 2)]
    rows.append(["**Geometric mean**", "", *(cell for mean in means for cell in ("", f"**{mean:.1f}×**"))])
    return table(["Kernel", RELEASE, "One core", "As fast", "Two cores", "As fast"], rows)


def warm(
    tree: Tree, campaigns: Sequence[Campaign], core_sets: Sequence[Sequence[int]]
) -> list[dict[str, Any]]:
    plan = {"campaigns": [asdict(each) for each in campaigns], "cores": core_sets}
    found: list[dict[str, Any]] = json.loads(tree.run([SIDE, "warm", json.dumps(plan)], core_sets[0]).output)
    if not all(Path(each["tree"]).samefile(tree.root) for each in found):
        sys.exit(f"gpuemu was not imported from {tree.root}")
    return found


def verdicts(campaigns: Sequence[Campaign], olds: Sequence[Any], news: Sequence[Any]) -> str:
    rows = []
    for campaign, old, new in zip(campaigns, olds, news, strict=True):
        if (old["seeds"], old["digest"]) != (new["seeds"], new["digest"]):
            sys.exit(f"the two trees did not run the same cases of {campaign.label}")
        counts = (" / ".join(str(side["statuses"].count(s)) for s in ("pass", "fail")) for side in (old, new))
        rows.append([campaign.label, len(old["seeds"]), f"`{old['digest'][:12]}`", *counts])
    return table(["Kernel", "Cases", "Inputs' SHA-256", f"Passed / failed, {RELEASE}", "Now"], rows)


def whole(old: Tree, new: Tree, campaign: Campaign, core_sets: Sequence[Sequence[int]]) -> list[float]:
    listed = [
        SIDE,
        "fuzz",
        json.dumps(campaign.seeds),
        *campaign.flags,
        "--iterations",
        str(len(campaign.seeds)),
    ]
    runs = [old.run(["-m", "gpuemu", "fuzz", *campaign.flags], core_sets[0])]
    runs += [new.run(listed, cores) for cores in core_sets]
    if any(json.loads(run.output)["iterations"] != len(campaign.seeds) for run in runs):
        sys.exit(f"a whole process did not run every case of {campaign.label}")
    return [run.seconds for run in runs]


def own_cases(tree: Tree, campaigns: Sequence[Campaign], cores: Sequence[int]) -> str:
    rows = []
    for campaign in campaigns:
        run = tree.run(["-m", "gpuemu", "fuzz", *campaign.flags], cores)
        rows.append([campaign.label, json.loads(run.output)["iterations"], f"{run.seconds:.1f} s"])
    return table(["Kernel", "Cases", "Two cores"], rows)


def memory(tree: Tree, campaign: Campaign, lengths: Sequence[int], cores: Sequence[int]) -> str:
    rows = []
    for length in lengths:
        command = ["-m", "gpuemu", "fuzz", *campaign.flags, "--iterations", str(length)]
        run = tree.run(command, cores, watches_memory=True)
        cases, (command_peak, *workers) = json.loads(run.output)["iterations"], run.peaks
        rows.append(
            [f"{cases:,}", f"{run.seconds:.1f} s", f"{command_peak:.0f} MB", f"{max(workers):.0f} MB"]
        )
    return table(
        [f"Cases of {campaign.label}", "Two cores", "The command's peak", "The largest worker's"], rows
    )


def publish(name: str, text: str, writes: bool) -> None:
    print(f"{name}\n\n{text}\n", flush=True)
    if writes:
        block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        PAGE.write_text(block.sub(lambda _: f"{text}\n", PAGE.read_text(), count=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "kernels", nargs="*", metavar="KERNEL", help=f"of {', '.join(CAMPAIGNS)}; default: all"
    )
    parser.add_argument("--write", action="store_true", help="put the tables in docs/speed.md")
    parser.add_argument("--long", type=int, default=10_000, help="cases of the long campaign; 0 skips it")
    parser.add_argument("--seed", type=int, default=0, help="of the campaigns")
    given, available = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if unknown := set(given.kernels) - CAMPAIGNS.keys():
        parser.error(f"no kernel is called {min(unknown)}")
    if len(available) < 2:
        parser.error("this needs two cores")
    one, two = core_sets = available[:1], available[:2]
    campaigns = [replace(CAMPAIGNS[name], seed=given.seed) for name in given.kernels or CAMPAIGNS]
    with tempfile.TemporaryDirectory() as folder:
        old, new = both_trees(Path(folder))
        olds = warm(old, campaigns, [one])
        campaigns = [replace(each, seeds=found["seeds"]) for each, found in zip(campaigns, olds, strict=True)]
        news = warm(new, campaigns, core_sets)
        publish("cases", verdicts(campaigns, olds, news), given.write)
        seconds = [before["seconds"] + now["seconds"] for before, now in zip(olds, news, strict=True)]
        publish("warm", ratios(campaigns, seconds), given.write)
        seconds = [whole(old, new, campaign, core_sets) for campaign in campaigns]
        publish("whole", ratios(campaigns, seconds), given.write)
        publish("own", own_cases(new, campaigns, two), given.write)
        if given.long:
            publish("memory", memory(new, campaigns[0], (100, given.long), two), given.write)


if __name__ == "__main__":
    main()
