"""The mutation score, and its tables. A survivor that has no label counts against the score."""

import re
import statistics
import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.mutation import rows as row_file
from benchmarks.mutation.cuda.operators import OPERATORS

LABELS = Path(__file__).with_name("survivors.toml")
DOCS = Path(__file__).parents[2] / "docs" / "mutation.md"
TARGET_PERCENT, FEWEST_HELD_OUT = 98, 200
_COLUMNS = ("Mutants", "Not run", "Equivalent", "Others", "Campaign", "Typical shape", "Ragged shape")


class Label(NamedTuple):
    kind: str  # "equivalent" or "gap"
    why: str


_NO_LABEL = Label("gap", "Not labelled, so it may be equivalent.")


def read_labels(path=LABELS):
    groups = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {
        name: Label(kind, " ".join(group["why"].split()))
        for kind in groups
        for group in groups[kind]
        for name in group["mutants"]
    }


def operator_of(row):
    return re.search(r" (\w+)\(", row["id"])[1]


def _table(header, lines):
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *lines))


def _share(count, total):
    return f"{count} ({count / total:.1%})" if total else "0"


@dataclass(frozen=True)
class Score:
    header: dict
    unmutated: list[dict]
    mutants: list[dict]
    labels: dict[str, Label]

    @classmethod
    def read(cls, path):
        header, rows = row_file.read(path)
        unmutated, mutants = ([row for row in rows.values() if key in row] for key in ("cases", "outcome"))
        return cls(header, unmutated, mutants, read_labels())

    def where(self, **facts):
        return replace(self, mutants=[row for row in self.mutants if facts.items() <= row.items()])

    def of_operator(self, name):
        return replace(self, mutants=[row for row in self.mutants if operator_of(row) == name])

    def having(self, outcome):
        return self.where(outcome=outcome).mutants

    def label(self, row):
        return self.labels.get(row["id"], _NO_LABEL)

    @property
    def _unkilled(self):
        return self.having("survived") + self.having("trusted")

    @property
    def gaps(self):
        return [row for row in self._unkilled if self.label(row).kind != "equivalent"]

    @property
    def non_equivalent(self):
        return self.having("killed") + self.gaps

    @property
    def contradicted(self):
        """Labelled equivalent and yet caught: a wrong label, or a false alarm."""
        caught = (
            row
            for row in self.mutants
            if row["outcome"] == "killed" or row.get("typical") or row.get("ragged")
        )
        return [row for row in caught if self.label(row).kind == "equivalent"]

    @property
    def meets_target(self):
        return (
            not self.contradicted
            and not any("fail" in row["cases"] for row in self.unmutated)
            and len(self.where(held_out=True).non_equivalent) >= FEWEST_HELD_OUT
            and len(self.where(language="CUDA").non_equivalent) > 0
            and 100 * len(self.having("killed")) >= TARGET_PERCENT * len(self.non_equivalent)
        )

    def _one_shape(self, shape, *findings):
        return sum(row.get(shape) in findings for row in self.non_equivalent)

    def _cells(self, show=lambda count, total: count):
        total, killed = len(self.non_equivalent), len(self.having("killed"))
        equivalent = len(self._unkilled + self.having("same code")) - len(self.gaps)
        caught = [killed, *(self._one_shape(shape, "values", "sanitizer") for shape in ("typical", "ragged"))]
        counts = [len(self.mutants), len(self.mutants) - equivalent - total, equivalent, total]
        return counts + [show(count, total) for count in caught]

    def by_set(self):
        parts = {
            "All": self,
            "Held out": self.where(held_out=True),
            "Held out, Triton": self.where(held_out=True, language="Triton"),
            "Held out, CUDA": self.where(held_out=True, language="CUDA"),
            "Tuned on": self.where(held_out=False),
        }
        return _table(["Set", *_COLUMNS], [[name, *part._cells(_share)] for name, part in parts.items()])

    def by_operator(self):
        lines = [[f"`{name}`", *self.of_operator(name)._cells()] for name in OPERATORS]
        return _table(["Operator", *_COLUMNS], lines)

    def by_op(self):
        statuses = ("pass", "inconclusive", "rejected", "fail")
        lines = [
            [row["id"], *(row["cases"].get(status, 0) for status in statuses)]
            for row in sorted(self.unmutated, key=lambda row: row["id"])
        ]
        return _table(["Unmutated op", "Passed", "Inconclusive", "Rejected", "Failed"], lines)

    def by_gap(self):
        counts = Counter((self.label(row).why, row["held_out"]) for row in self.gaps)
        reasons = Counter(self.label(row).why for row in self.gaps).most_common()
        lines = [[counts[why, True], counts[why, False], why] for why, _ in reasons]
        return _table(["Held out", "Tuned on", "Why they survive"], lines)

    def facts(self):
        cases = [row["case"] for row in self.having("killed")] or [0]
        kinds = Counter(row["kind"] for row in self.having("killed")).most_common()
        by_values = [self._one_shape(shape, "values") for shape in ("typical", "ragged")]
        seconds = sum(row.get("seconds", 0) for row in (*self.unmutated, *self.mutants))
        lines = {
            "The target": "Met" if self.meets_target else "Not met",
            "Campaigns": f"Seed {self.header['seed']}, {self.header['iterations']} cases asked for",
            "Versions": ", ".join(map(" ".join, self.header["versions"].items())),
            "Cases to a kill": f"Median {statistics.median(cases):g}, most {max(cases)}",
            "Killed as": ", ".join(f"`{kind}` {count}" for kind, count in kinds),
            "Caught by one shape without the sanitizer": "Typical {}, ragged {}".format(*by_values),
            "Gaps that pass with a warning of the narrow sum": sum(
                row.get("warned", False) for row in self.gaps
            ),
            "Equivalent by their label, and given no campaign": len(self.having("trusted")),
            "CPU time": f"{seconds / 60:.0f} minutes",
        }
        return _table(["Fact", "Value"], lines.items())

    def tables(self):
        return {table.__name__: table() for table in (self.by_set, self.by_operator, self.facts, self.by_gap)}

    def written_into(self, page):
        """The page with each table in place of the one that follows its comment."""
        for name, table in self.tables().items():
            before, mark, after = page.partition(f"<!-- {name} -->\n")
            if not mark:
                raise ValueError(f"the page has no place for the table {name}")
            page = before + mark + table + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
        return page

    def __str__(self):
        lines = [
            f"{'gap' if row['id'] in self.labels else 'survivor with no label'}: {row['id']}"
            for row in self.gaps
        ]
        lines += [f"labelled equivalent, yet caught: {row['id']}" for row in self.contradicted]
        return "\n\n".join([*self.tables().values(), self.by_op(), "\n".join(lines)])
