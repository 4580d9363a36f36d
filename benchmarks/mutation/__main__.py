"""Count the mutants of third-party Triton kernels that a default campaign kills.

python -m benchmarks.mutation                      the tables, from the committed results
python -m benchmarks.mutation --results new.jsonl  measure into that file, or go on where it ends
python -m benchmarks.mutation --show TEXT          the changed lines of each mutant whose id contains TEXT

Exits 1 unless every unmutated op passes and 95% of at least 200 non-equivalent mutants are killed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.mutation import report, rows
from gpuemu_core.base.errors import EXIT_USAGE, UsageError


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--results", type=Path, metavar="FILE")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="measure the mutants whose id contains TEXT"
    )
    parser.add_argument("--show", metavar="TEXT")
    parser.add_argument("--per-operator", type=int, metavar="N", help="draw so many mutants; by default, all")
    parser.add_argument("--seed", type=int, default=0, help="of the draw; every campaign has seed 0")
    parser.add_argument("--iterations", type=int, metavar="N", help="a shorter campaign, for a quick look")
    options = parser.parse_args(arguments)
    if options.only and not options.results:
        parser.error("--only needs --results")
    try:
        if options.results or options.show is not None:
            from benchmarks.mutation import study  # it imports torch

            if options.show is not None:
                print(study.changed_lines(options.show))
                return 0
            mutants = study.choose(options.per_operator, options.seed, options.only)
            study.run(options.results, mutants, options.iterations)
        score = report.Score.read(options.results or rows.COMMITTED)
    except (UsageError, OSError) as error:
        print(error, file=sys.stderr)
        return EXIT_USAGE
    print(score.tables())
    return 0 if score.meets_target else 1


if __name__ == "__main__":
    sys.exit(main())
