"""Live checks leave their shapes in the store, and a campaign runs them."""

import json
import threading

import numpy as np
import pytest

import gpuemu
from gpuemu_core.store import shapes
from gpuemu_core.store.failures import Store

SCALING = gpuemu.Op("x[..., H], w[H] -> [..., H]", lambda x, w: x * w, name="scaling", dtypes=["float32"])


def wrong_at_one_width(x, w):
    # No constant in the code gives the width away.
    return x * w * np.float32(str(x.shape[-1]) != "1237")


def recorded(tmp_path, *calls, name="served", op="scaling", signature=SCALING.signature):
    def array(given):
        return {"dtype": "float32", **(given if isinstance(given, dict) else {"shape": given})}

    listed = [{"arrays": {label: array(given) for label, given in call.items()}} for call in calls]
    kernel = {"name": name, "op": op, "signature": signature, "calls": listed}
    (path := tmp_path / "recorded.json").write_text(json.dumps({"format": 1, "kernels": [kernel]}))
    return path


def test_a_server_whose_checks_passed_leaves_shapes_that_find_another_kernels_fault():
    served = gpuemu.validate(SCALING, mode="raise")(lambda x, w: x * w)
    secret = np.full((5, 3 * 1237), 0.8125, np.float32)
    served(secret[:, :1237], secret[0, :1237])
    gpuemu.flush()
    text = (Store().root / "shapes.json").read_text()
    assert json.loads(text)["kernels"][0]["calls"][0]["arrays"]["x"] == {
        "shape": [5, 1237],
        "dtype": "float32",
        "strides": [3711, 1],
    }
    assert "8125" not in text and not Store().paths()

    assert gpuemu.fuzz(wrong_at_one_width, SCALING, 10).ok
    failure = gpuemu.fuzz(wrong_at_one_width, SCALING, 10, shapes_from=Store().root).failures[0]
    assert (failure.shapes["x"], failure.layouts) == ((5, 1237), {"x": "strided"})
    record = Store().listing(failure.seed).records[0]
    assert record.placements["x"].strides == (3711, 1) and "shapes_from" not in record.header.options


def test_recording_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("GPUEMU_SHAPES", "off")
    gpuemu.validate(SCALING, mode="raise")(lambda x, w: x * w)(np.ones((2, 3), "f"), np.ones(3, "f"))
    gpuemu.flush()
    assert not Store().root.exists()


def fitted(kernel, op, path, **options):
    from gpuemu_core.fuzz.campaign import Campaign
    from gpuemu_core.model.options import Options

    options = Options.parse({"shapes_from": path, "framework": "numpy", **options})
    return Campaign(kernel, op, options, call_first=False).header.recorded


def test_a_large_call_loses_rows_and_keeps_its_width_its_tail_and_its_order_in_memory(tmp_path):
    x = {"shape": [64, 4099, 2880], "strides": [4099 * 2880, 1, 4099]}
    case = fitted(wrong_at_one_width, SCALING, recorded(tmp_path, {"x": x, "w": [2880]}))[0]
    batch, rows, width = case["sizes"].values()
    assert (batch, rows % 64, width) == (2, 3, 2880) and 128 < rows < 4099
    assert case["strides"] == {"x": (rows * 2880, 1, rows)}
    assert case["notes"] == (
        f"1 of 1 recorded shapes ran with their batch axes cut, "
        f"such as axis 0 from 64 to 2, axis 1 from 4099 to {rows}",
    )


def test_attention_keeps_its_head_size_and_loses_batch_and_heads_before_length(tmp_path):
    path = recorded(tmp_path, dict.fromkeys("qkv", (8, 32, 1000, 80)), op="attention")
    sizes = fitted(lambda q, k, v: q, "attention", path)[0]["sizes"]
    assert sorted(sizes.values()) == [2, 4, 80, 1000, 1000]


def test_what_is_left_out_is_said(tmp_path):
    path = recorded(tmp_path, {"x": [2, 40], "w": [40]}, {"x": [2, 2**25], "w": [2**25]})
    result = gpuemu.fuzz(lambda x, w: x * w, SCALING, 5, shapes_from=path)
    assert [case.shapes["x"] for case in result.cases].count((2, 40)) >= 3
    assert result.warnings == [
        "1 of 2 recorded shapes were not run: they are too large to judge, even with one row"
    ]


@pytest.mark.parametrize(
    ("call", "more", "options", "message"),
    [
        (
            {"x": [2, 8]},
            {"op": "softmax"},
            {},
            r"no shapes of wrong_at_one_width .* those of served \(softmax\)",
        ),
        ({"x": [2, 8], "w": [9]}, {}, {}, "none of the 1 shapes .* w has shape"),
        ({"x": [2, 8], "w": [8]}, {}, {"dims": {"H": 64}}, "does not allow H=8"),
        ({"x": [2, 8], "w": [8]}, {}, {"constraints": ["H % 16 == 0"]}, "break H % 16 == 0"),
        ({"x": [2, -8], "w": [8]}, {}, {}, r"x.shape\[1\] must be a whole number"),
        ({"x": {"shape": [2, 8], "strides": [1]}}, {}, {}, "one stride for each axis"),
    ],
)
def test_shapes_that_cannot_be_used_are_an_error(tmp_path, call, more, options, message):
    with pytest.raises(gpuemu.UsageError, match=message):
        gpuemu.fuzz(wrong_at_one_width, SCALING, shapes_from=recorded(tmp_path, call, **more), **options)


def test_a_path_without_shapes_is_an_error(tmp_path):
    (tmp_path / "other.json").write_text('{"format": 1}')
    for name, message in (
        (".", "has no shapes.json"),
        ("other.json", "no recorded"),
        ("gone", "cannot read"),
    ):
        with pytest.raises(gpuemu.UsageError, match=message):
            gpuemu.fuzz(wrong_at_one_width, SCALING, shapes_from=tmp_path / name)


def kernel_with(name, *seen):
    return shapes.Kernel(name, tuple(shapes.Call({"x": shapes.Array(shape, "float16")}) for shape in seen))


def test_writers_lose_nothing_of_each_other(tmp_path):
    def write(name):
        for rows in range(1, 6):
            shapes.add(tmp_path / shapes.NAME, [kernel_with(name, (rows, 8))])

    writers = [threading.Thread(target=write, args=[name]) for name in "abcd"]
    [each.start() for each in writers], [each.join() for each in writers]
    assert [(each.name, len(each.calls)) for each in shapes.read(tmp_path)] == [(name, 5) for name in "abcd"]


def test_a_thousand_batch_sizes_leave_room_for_a_new_width(tmp_path):
    shapes.add(tmp_path / shapes.NAME, [kernel_with("a", *((rows, 64) for rows in range(1, 1001)))])
    shapes.add(tmp_path / shapes.NAME, [kernel_with("a", (7, 72))])
    kept = {call.arrays["x"].shape for call in shapes.read(tmp_path)[0].calls}
    assert len(kept) == shapes.MOST_PER_KERNEL and {(1, 64), (1000, 64), (7, 72)} <= kept
