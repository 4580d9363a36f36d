"""Count the mutants of third-party Triton and CUDA kernels that a default campaign kills.

python -m benchmarks.mutation                      the tables, from the committed results
python -m benchmarks.mutation --results new.jsonl  measure into that file, or go on where it ends
python -m benchmarks.mutation --show TEXT          the changed lines of each mutant whose id contains TEXT

Exits 1 unless every unmutated op passes and 98% of the non-equivalent mutants are killed,
among which are some in CUDA and at least 200 that are held out.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.mutation import report, rows
from gpuemu_core.base.errors import EXIT_USAGE, UsageError
from gpuemu_core.model.options import Options


def _parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--results", type=Path, metavar="FILE")
    add("--seed", help="of every campaign; by default, that of the committed results")
    add("--jobs", type=int, default=1, metavar="N", help="measure in so many processes")
    add("--only", default="", metavar="TEXT", help="measure the mutants whose id contains TEXT")
    add("--unmutated", action="store_true", help="run the ops as they are, and no mutant")
    add(
        "--trust-labels", action="store_true", help="give no campaign to a mutant that is labelled equivalent"
    )
    add("--iterations", type=int, metavar="N", help="a shorter campaign, for a quick look")
    add(
        "--publish",
        action="store_true",
        help="keep these results as the committed ones, and rewrite the docs",
    )
    add("--show", metavar="TEXT")
    options = parser.parse_args(arguments)
    if not options.results and (options.only or options.unmutated or options.seed or options.iterations):
        parser.error("--only, --unmutated, --seed and --iterations need --results")
    if options.publish and (options.only or options.unmutated or options.iterations):
        parser.error("--publish is for the whole study, with default campaigns")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, not {options.jobs}")
    return options


def _measure(options):
    seed = options.seed or rows.read(rows.COMMITTED)[0]["seed"]
    campaigns = Options.parse({"iterations": options.iterations, "seed": seed})
    measured = rows.resume(options.results, campaigns.seed, campaigns.iterations)
    from benchmarks.mutation import study  # it imports torch

    labels = report.read_labels() if options.trust_labels else {}
    trusted = {name for name, label in labels.items() if label.kind == "equivalent"}
    done = {name for name, row in measured.items() if row.get("outcome") != "trusted" or name in trusted}
    mutants = [mutant for mutant in study.choose(options.only) if mutant.id not in done]
    study.run(options.results, mutants, campaigns, options.jobs, options.unmutated, trusted)


def _publish(path):
    header, measured = rows.read(path)
    rows.write(rows.COMMITTED, header, dict(sorted(measured.items())))
    page = report.Score.read(rows.COMMITTED).written_into(report.DOCS.read_text(encoding="utf-8"))
    report.DOCS.write_text(page, encoding="utf-8")


def main(arguments=None):
    options = _parse(arguments)
    path = options.results or rows.COMMITTED
    try:
        if options.show is not None:
            from benchmarks.mutation.study import changed_lines

            print(changed_lines(options.show))
            return 0
        if options.results:
            _measure(options)
        if options.publish:
            _publish(path)
        score = report.Score.read(path)
    except (UsageError, OSError) as error:
        print(error, file=sys.stderr)
        return EXIT_USAGE
    print(score)
    return 0 if score.meets_target else 1


if __name__ == "__main__":
    sys.exit(main())
