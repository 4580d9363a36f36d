"""Failed calls that have no name of their own: saved, run again and shrunk. These need no framework."""

import json
import logging
import random
import re
import runpy
from pathlib import Path

import msgspec
import numpy as np
import pytest

import gpuemu
from gpuemu_core.live.log_lines import MOST_CHARACTERS, short
from gpuemu_core.live.saved.building import Builder
from gpuemu_core.model import saved as data
from gpuemu_core.store.failures import Store, read_snapshot
from tests.live.support import normal, outcome

LAYER = """
import numpy as np
import gpuemu

class Table:
    def __init__(self, weight, prompt):
        self.weight, self.prompt, self.history, self.mode = weight, prompt, [31337, 31338], "twice"

    def reference(self, ids):
        return self.weight[ids] * 2

    @gpuemu.validate(reference=reference)
    def look_up(self, ids):
        rows = self.weight[ids] * (2 if self.mode == "twice" else 1)
        return np.where(FAULT, 0, rows)
"""
LAST_ROW, ONE_VALUE = "ids[..., None] == len(self.weight) - 1", "rows == 2 * 4242"


@pytest.fixture
def fail(tmp_path, monkeypatch, caplog):
    """Makes the layer fail live. Returns the logged command's arguments."""
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text("")

    def run(fault):
        Path("layer.py").write_text(LAYER.replace("FAULT", fault))
        table = gpuemu.load("layer.py:__dict__")["Table"](np.full((37, 6), 4242, "float32"), "my_secret")
        table.look_up(np.array([[3, 36, 5, 1, 2]] * 3))
        assert outcome()[:2] == (0, 1)
        return caplog.text.partition("replay with: gpuemu ")[2].split()

    return run


def mend():
    Path("layer.py").write_text(LAYER.replace("FAULT", "False"))


def test_a_method_replays_shrinks_and_shows_its_fix(cli, fail):
    command = fail(LAST_ROW)
    (record,) = Store().listing().records
    assert not read_snapshot(record)
    assert not re.search("4242|my_secret|3133", record.call) and "twice" in record.call
    status, out, _ = cli(*command)
    assert status == 1 and "ran today's layer.py:Table.look_up, on generated values" in out

    status, out, _ = cli("minimize", command[1], "-o", "test_small.py", "--json")
    assert status == 1 and json.loads(out)["shapes"] == {"self_weight": [1, 1], "ids": [1, 1]}
    with pytest.raises(gpuemu.ValidationError):
        runpy.run_path("test_small.py", run_name="__main__")
    mend()
    assert cli(*command)[0] == 0


def test_a_fault_that_generated_values_never_showed_is_not_called_fixed(cli, fail):
    command = fail(ONE_VALUE)
    mend()
    status, out, _ = cli(*command)
    assert status == 3 and "GPUEMU_SNAPSHOTS" in out


def test_a_snapshot_replays_the_very_inputs_and_weights(cli, fail, monkeypatch):
    monkeypatch.setenv("GPUEMU_SNAPSHOTS", "1")
    command = fail(ONE_VALUE)
    status, out, _ = cli(*command)
    assert status == 1 and "on its own inputs" in out


def test_no_command_is_offered_for_what_cannot_be_run_again(caplog):
    gpuemu.validate("relu")(lambda x: x + 1)(normal(3, 4))
    assert outcome()[1] == 1
    assert "gpuemu reproduce" not in caplog.text
    assert re.search("cannot be run again: .*not at the top level of a file.*GPUEMU_SNAPSHOTS", caplog.text)


def test_a_log_line_is_short_and_its_command_is_whole(caplog, monkeypatch):
    monkeypatch.setenv("GPUEMU_SNAPSHOTS", "1")
    arrays = {f"model_layers_{at}_{'self_attn_' * 30}weight": normal(2, 3) for at in range(40)}
    sizes = {f"size_{at}": at for at in range(300)}
    kernel = gpuemu.validate(reference=lambda **given: given[next(iter(arrays))], name="k" * 900)
    kernel(lambda **given: -given[next(iter(arrays))])(**arrays, **sizes)
    assert outcome()[1] == 1
    (line,) = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    text, _, command = line.partition("replay with: ")
    assert len(text) <= MOST_CHARACTERS and "elements wrong" in text
    assert command == Store().listing().records[0].case.replay
    assert short("a; b") == "a; b"


EXAMPLE = data.Saved(
    data.VERSION,
    "numpy",
    [data.Input("x", (2, 3), "float32", (3, 1)), data.Input("ids", (4,), "int64")],
    [
        data.Way(
            "it",
            data.Call(
                data.Compiled(
                    "torch",
                    data.Graph(
                        "torch",
                        2,
                        [
                            data.Node(
                                "operator.getitem", [data.Use(0), data.Items("slice", [None, 2, None])]
                            ),
                            data.Node("torch.softmax", [data.Use(2)], {"dim": -1}, label="weights"),
                        ],
                        data.Items("tuple", [data.Use(3)]),
                    ),
                    {"max_autotune": True},
                ),
                [data.Array(0), data.Array(1)],
            ),
            data.OpCall("softmax", {"x": data.Read(data.Array(0), "x[0]"), "scale": data.Special("inf")}),
        )
    ],
)
JUNK = [
    None,
    -1,
    2**70,
    1.5,
    "",
    "a b()",
    "x\n",
    [],
    {},
    [[1]],
    {"is": "use", "index": 9},
    {"is": "array", "index": 2},
]


def mutated(document, rng):
    places, waiting = [], [document]
    while waiting:
        holder = waiting.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    (holder, key), (other, at) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = json.loads(json.dumps(rng.choice([*JUNK, other[at]])))
    return document


def test_the_parser_gives_a_sound_call_or_says_what_is_damaged():
    text, rng, accepted = data.to_text(EXAMPLE), random.Random(16), 0
    assert data.parse(text, "it") == EXAMPLE
    for _ in range(1500):
        changed = json.dumps(mutated(json.loads(text), rng))
        changed = changed[: rng.randrange(len(changed))] if rng.random() < 0.05 else changed
        try:
            saved = data.parse(changed, "the file")
        except gpuemu.UsageError as error:
            assert re.match("the file (is damaged|holds a call saved in version)", str(error))
            assert len(str(error)) < 400
            continue
        accepted += 1
        assert data.parse(data.to_text(saved), "it") == saved
        assert all(each.index < len(saved.inputs) for each in data.find(data.Array, saved.ways))
        for graph in data.find(data.Graph, saved.ways):
            for at, node in enumerate(graph.nodes, graph.parameters):
                assert all(use.index < at for use in data.find(data.Use, node, skipping=(data.Graph,)))
    assert 50 < accepted < 750


def with_argument(value):
    return msgspec.structs.replace(EXAMPLE, ways=[data.Way("it", data.Call(None, [value]), None)])


def nested(depth):
    return data.Items("list", [nested(depth - 1)]) if depth else 0


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (with_argument(nested(60)), "nested too deeply"),
        (with_argument("print(1)"), "text that is not a setting"),
        (with_argument(data.Bound(None, [], {"import": 1})), "keyword"),
        (with_argument(data.Bound(None, [], {"a=1, b": 1})), "matching regex"),
        (msgspec.structs.replace(EXAMPLE, inputs=[data.Input("x", (2**20, 2**20), "float32")] * 2), "GiB"),
        (msgspec.structs.replace(EXAMPLE, version=2), "upgrade gpuemu"),
    ],
)
def test_the_parser_has_limits(saved, words):
    with pytest.raises(gpuemu.UsageError, match=words):
        data.parse(data.to_text(saved), "it")


@pytest.mark.parametrize(
    "value",
    [
        data.Named("os:getcwd"),
        data.Named("builtins:len"),
        data.Named("numpy:load"),
        data.Named("tests.live.support:os.getcwd"),
        data.Constant("numpy", "load"),
        data.Read(1, "x.__class__"),
        data.Instance(data.Constant("numpy", "add"), {}),
    ],
)
def test_a_record_names_only_a_users_own_code(value):
    with pytest.raises(gpuemu.UsageError):
        Builder("cpu").build(value)


def test_a_damaged_call_is_bad_input(cli, fail):
    command = fail(LAST_ROW)
    (record,) = Store().listing().records
    record.path.write_bytes(record.path.read_bytes().replace(b"ways", b"wayz"))
    status, _, err = cli(*command)
    assert status == 2 and "is damaged: in its saved call" in err
    assert cli("failures")[0] == 0
