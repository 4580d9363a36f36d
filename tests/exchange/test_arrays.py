import io
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gpuemu_core.base.errors import UsageError
from gpuemu_core.exchange import arrays
from gpuemu_core.store import tensors
from tests.exchange.programs import checked, softmax

X = np.random.default_rng(0).normal(size=(5, 33)).astype(ml_dtypes.bfloat16)


def npy(values, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(values), version)
    return file.getvalue()


def npz(**members):
    file = io.BytesIO()
    np.savez_compressed(file, **members)
    return file.getvalue()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@given(
    hnp.arrays(
        hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes() | hnp.boolean_dtypes(),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
)
def test_npy_reads_as_numpy_wrote_it(values, order, version):
    read = arrays.decode(npy(np.asarray(values, order=order), version), "file")[arrays.UNNAMED]
    assert (read.dtype.name, read.shape, read.dtype.isnative) == (values.dtype.name, values.shape, True)
    np.testing.assert_array_equal(read, values)


@given(st.sampled_from([npy(X[:1, :4]), npz(x=X[:1, :4]), tensors.encode({"x": X[:1, :4]})]), st.data())
def test_damage_gives_a_usage_error_or_arrays(whole, data):
    at = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(UsageError):
        arrays.decode(whole[:at], "file")
    try:
        found = arrays.decode(
            whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :], "file"
        )
    except UsageError:
        return
    assert sum(values.nbytes for values in found.values()) <= 8


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ml_dtypes_come_back_from_numpy_save(name):
    values = X.astype(getattr(ml_dtypes, name))
    for content in (npy(values), arrays.encode_npy(values)):
        read = arrays.as_meant(arrays.decode(content, "file")[arrays.UNNAMED], [name], "x")
        assert read.dtype == values.dtype and read.tobytes() == values.tobytes()


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def torch_like():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (npy(np.array([Planted()])), "pickled"),
        (npz(x=np.array([Planted()])), "pickled"),
        (torch_like(), "torch.save"),
        (npy(np.zeros(2, complex)), "not a type of real number"),
        (npy(np.zeros(2, "f4,f4")), "not a type of real number"),
        (npy(X) + npy(X), "left over"),
        (npy(X).replace(b"(5, 33), }          ", b"(5, 330000000000), }"), "the limit is"),
        (npz(x=np.zeros(10**5)), "unpacks to more"),
    ],
    ids=range(8),
)
def test_what_is_not_a_plain_array_is_refused(content, problem):
    with pytest.raises(UsageError, match=problem):
        arrays.decode(content, "file", limit=10**4)
    assert not Path("unpickled").exists()


SAVED_AS = {
    "void": (lambda a: a, []),
    "uint16": (lambda a: a.view(np.uint16), ["--dtype", "bf16"]),
    "int16, Fortran": (lambda a: np.asfortranarray(a.view(np.int16)), ["--dtype", "bf16"]),
    "big-endian uint16": (lambda a: a.view(np.uint16).astype(">u2"), ["--dtype", "bf16"]),
    "widened, big-endian": (lambda a: a.astype(np.float32).astype(">f4"), ["--dtype", "bf16"]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_own_bfloat16_dumps_in_every_form(cli, form):
    save, more = SAVED_AS[form]
    right = softmax(X)
    wrong = right.copy()
    wrong[-1, -1] *= 2
    for name, values in (("a", X), ("right", right), ("wrong", wrong)):
        np.save(f"{name}.npy", save(values))
    assert checked(cli, "--op", "softmax", "--input", "a.npy", "--output", "right.npy", *more)[0] == 0
    status, result = checked(cli, "--op", "softmax", "--input", "x=a.npy", "--output", "wrong.npy", *more)
    assert (status, result["failures"][0]["verdict"]["worst"]["index"]) == (1, [4, 32])
    assert cli("reproduce", result["failures"][0]["seed"])[0] == 1


def test_an_unstated_dtype_is_asked_for_or_hinted_at(cli):
    arguments = ("check", "--op", "softmax", "--input", "x.npy", "--output", "y.npy")
    np.save("x.npy", X.view(np.uint16))
    np.save("y.npy", softmax(X).astype(np.float32))
    status, _, err = cli(*arguments)
    assert status == 2 and "--dtype bfloat16" in err
    np.save("x.npy", X.astype(np.float32))
    status, out, _ = cli(*arguments)
    assert status == 1 and "--dtype bfloat16" in out


def test_inputs_go_by_name_and_scalars_are_passed(cli):
    x = X.astype(np.float32) / 3
    np.save("x.npy", x)
    np.save("w.npy", x[0])
    np.save("y.npy", x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * x[0])
    arguments = ("check", "--op", "rmsnorm", "--input", "w.npy", "--input", "x.npy", "--output", "y.npy")
    assert cli(*arguments)[0] == 1
    assert cli(*arguments, "--scalar", "eps=0.5")[0] == 0
    assert "did you mean 'eps'" in cli(*arguments, "--scalar", "esp=0.5")[2]
    assert "type float" in cli(*arguments, "--scalar", "eps=big")[2]
