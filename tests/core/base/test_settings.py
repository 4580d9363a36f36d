"""The one reader of settings and records."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import pytest

from gpuemu_core.base.errors import UsageError
from gpuemu_core.base.settings import Amount, Count, Names, from_environment, parse, parse_document


def minutes(given):
    if not str(given).endswith("m"):
        raise UsageError("give minutes, such as 5m")
    return 60 * float(given[:-1])


@dataclass(frozen=True)
class Step:
    mode: Literal["warn", "raise"]
    scale: Amount = 1.0
    by_node: Mapping[int, Count] = field(default_factory=dict)

    def __post_init__(self):
        if self.scale == 13:
            raise UsageError("13 is unlucky")


class Job(msgspec.Struct, frozen=True):
    time_limit: Annotated[float | None, minutes] = None
    rounds: Count = 1
    loud: bool = False
    files: Names = ()
    steps: Mapping[str, Step] = {}
    first: Step | None = None


def test_data_becomes_a_typed_value():
    data = {"time-limit": "2m", "files": " a.py", "steps": {"x": {"mode": "warn", "by_node": {"1": 4}}}}
    assert parse(Job, data, "f") == Job(120.0, files=("a.py",), steps={"x": Step("warn", by_node={1: 4})})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"round": 1}, "unknown setting 'round'; did you mean 'rounds'?"),
        ({"rounds": True}, "rounds must be a whole number that is 0 or more, not True"),
        ({"loud": "yes"}, "loud must be true or false, not 'yes'"),
        ({"time_limit": 5}, "time_limit: give minutes, such as 5m"),
        ({"time_limit": "5m", "time-limit": "6m"}, "time_limit is given twice"),
        ({"files": ["a", " "]}, "files[1] must be text that is not empty, not ''"),
        ({"steps": []}, "steps must be a table, not []"),
        ({"steps": {"x": {}}}, "steps.x: mode is missing"),
        ({"steps": {"x": {"mode": "rais"}}}, "steps.x.mode: unknown value 'rais'; did you mean 'raise'?"),
        ({"first": {"mode": "warn", "scale": float("nan")}}, "first.scale must be a finite number"),
        ({"first": {"mode": "warn", "scale": 10**400}}, "first.scale must be a finite number"),
        ({"first": {"mode": "warn", "scale": 13}}, "first: 13 is unlucky"),
        ([], "it must be a table, not []"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_cause(data, message):
    with pytest.raises(UsageError, match=f"^job.toml: {re.escape(message)}"):
        parse(Job, data, "job.toml")


def test_a_newer_format_is_named_before_its_unknown_keys():
    assert parse_document(Job, {"format": 1, "rounds": 3}, "f", 1) == Job(rounds=3)
    with pytest.raises(UsageError, match="upgrade gpuemu"):
        parse_document(Job, {"format": 2, "novelty": 3}, "f", 1)


def test_a_bad_variable_is_reported_and_the_rest_are_used():
    complaints = []
    variables = {"GPUEMU_ROUNDS": "'4'", "GPUEMU_TIME_LIMIT": "5", "GPUEMU_LOUDD": "1", "GPUEMU_DIR": "x"}
    assert from_environment(Job, variables, complaints.append) == Job(rounds=4)
    assert complaints == [
        "GPUEMU_TIME_LIMIT='5' is ignored: give minutes, such as 5m",
        "GPUEMU_LOUDD is not a setting; did you mean GPUEMU_LOUD?",
    ]
