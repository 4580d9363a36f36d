"""Whether Triton's two engines agree on the corpus's correct kernels.

    python -m benchmarks.engine_agreement [--arch sm_80 sm_90] [--cases 24] [--only REGEX]

Every launch of every case also runs as compiled code, where a campaign would pick some.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter

from benchmarks.corpus.catalogue import ENTRIES
from gpuemu_core.fuzz.campaign import Campaign
from gpuemu_core.fuzz.dealer import case_for
from gpuemu_core.model.options import Options
from gpuemu_core.model.steps import Step
from gpuemu_core.run.trial import try_case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["sm_80", "sm_90"])
    parser.add_argument("--cases", type=int, default=24, help="for each kernel")
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    failed = 0
    controls = [
        e for e in ENTRIES if e.language == "triton" and not e.fault and re.search(given.only, e.name)
    ]
    for arch in given.arch:
        counts: Counter[str] = Counter()
        for entry in controls:
            options = Options.parse({**entry.options("emulated"), "arch": arch, "seed": given.seed})
            campaign = Campaign(entry.kernel(), entry.op(), options)
            for number in range(given.cases):
                case = case_for(campaign.subject, campaign.header, Step(number))
                trial = try_case(campaign.subject, case)
                counts.update(run.engine for run in trial.observation.device.engine_runs)
                counts[trial.verdict.status] += 1
                notes = [each for each in trial.verdict.warnings if "compiled code" in each]
                for text in notes + [trial.verdict.message] * (trial.verdict.status == "fail"):
                    print(f"{arch} {entry.name} {case!r}: {text}", flush=True)
        failed += counts["fail"]
        print(
            f"{arch}: {len(controls)} kernels, {given.cases * len(controls)} cases, {counts['fail']} failed; "
            f"{counts['ptx']} of {counts['ttir']} launches were compared",
            flush=True,
        )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
