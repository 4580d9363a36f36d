import json
import signal
import subprocess
import sys
import time

import pytest

from gpuemu_core.store.failures import Store


@pytest.mark.parametrize("target", ["good", "kernels.py:good", "kernels:good"])
def test_a_pass_prints_only_json_and_exits_0(cli, project, target):
    status, out, err = cli("fuzz", target, "--iterations", 6, "--json", "--dtype", "HALF", "--seed", "0x2A")
    data = json.loads(out)
    assert (status, data["format"], data["ok"], data["passed"], data["device"]) == (0, 1, True, 6, "cpu")
    assert data["seed"] == "0x000000000000002a" and "a kernel's own output" in err


def test_a_fault_exits_1_and_says_how_to_replay(cli, project, forked_workers):
    status, out, _ = cli("fuzz", "tail", "-n", 40)
    assert status == 1 and "Wrong only where H > 64" in out and "replay with: gpuemu reproduce 0x" in out


def test_too_little_judged_exits_3(cli, project, forked_workers):
    status, out, _ = cli("fuzz", "refuses", "--op", "scaling", "-n", 5)
    assert status == 3 and "needs a multiple of 8192" in out and "NOT A PASS" in out


@pytest.mark.parametrize(("kernel", "kind"), [("segfaults", "crash"), ("hangs", "timeout")])
def test_a_crash_or_hang_costs_one_case(cli, project, forked_workers, kernel, kind):
    status, out, _ = cli("fuzz", kernel, "--op", "kernels.py:scaling", "-n", 13, "--timeout", 1, "--json")
    data = json.loads(out)
    assert status == 1 and data["passed"] >= 8 and data["iterations"] == 13
    assert {(each["kind"], each["shapes"]["x"][1] > 400) for each in data["failures"]} == {(kind, True)}
    status, out, _ = cli("reproduce", data["failures"][0]["seed"], "--json")
    assert (status, json.loads(out)["kind"]) == (1, kind)


def test_a_slow_import_inside_a_call_is_no_timeout(cli, project):
    project.with_name("slow.py").write_text("import time\ntime.sleep(4)")
    project.write_text(project.read_text() + "def lazy(x, w):\n    import slow\n    return x * w")
    assert cli("fuzz", "lazy", "--op", "scaling", "-n", 3, "--timeout", 2)[0] == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_keeps_what_was_found(project, stop):
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    code = "import signal, gpuemu.cli; signal.signal(signal.SIGINT, signal.default_int_handler); gpuemu.cli.main()"
    command = [sys.executable, "-c", code, "fuzz", "tail", "-n", "100000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while len(Store().paths()) < 3 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(stop)
        out = process.stdout.read()
    listing = Store().listing()
    assert len(listing.records) >= 3 and not listing.damaged
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "stopped early: interrupted" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fuzz", "tial"], "did you mean 'tail'"),
        (["fuzz", "kernels.py:tial"], "did you mean 'tail'"),
        (["fuzz", "kernel.py:tail"], "did you mean 'kernels.py'"),
        (["fuzz", "kernls:tail"], "did you mean 'kernels'"),
        (["fuzz", "kernels.py"], "write file.py:function"),
        (["fuzz", "softmax.cu"], "`gpuemu cases`"),
        (["fuzz", "hangs"], "say which op hangs computes"),
        (["fuzz", "hangs", "--op", "sofmax"], "did you mean 'softmax'"),
        (["fuzz", "hangs", "--op", "softmax"], "does not fit softmax"),
        (["fuzz", "good", "--dtype", "bfloat61"], "did you mean 'bfloat16'"),
        (["fuzz", "good", "--strategy", "boundry"], "did you mean 'boundary'"),
        (["fuzz", "good", "--seed", "0xZ"], "bad seed"),
        (["fuzz", "good", "--iterations", "many"], "--iterations"),
        (["fuzz", "good", "--iteratons", "3"], "--iterations"),
        (["fuz"], "'fuzz'"),
        (["reproduce", "17"], "no failure with seed"),
        (["ops", "rmsnrom"], "did you mean 'rmsnorm'"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(cli, project, forked_workers, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(x:", "SyntaxError"),
        ("import os\nraise KeyError('k')", "at line 2: KeyError"),
        ("import gpuemu\ngpuemu.Op('x[', abs)", "bad signature"),
        ("import ctypes; ctypes.string_at(0)", "killed its process"),
        ("import sys; sys.modules['jax'] = None; import jax", "pip install '.[jax]'"),
    ],
)
def test_a_file_that_cannot_load_is_bad_input(cli, project, source, message):
    project.write_text(source)
    status, _, err = cli("fuzz", "kernels.py:f")
    assert (status, err.count("\n")) == (2, 1) and message in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_settings_as_windows_saves_them(cli, project, forked_workers, encoding):
    text = '[tool.gpuemu]\r\nkernels = ["kernels"]\r\niterations = 4\r\ndtypes = ["FP16"]\r\nseed = 0x10\r\n'
    project.with_name("pyproject.toml").write_bytes(text.encode(encoding))
    data = json.loads(cli("fuzz", "good", "--json")[1])
    assert (data["iterations"], data["options"]["dtypes"], int(data["seed"], 16)) == (4, ["float16"], 16)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("iteratons = 3", "did you mean 'iterations'"),
        ("iterations = 'lots'", "whole number"),
        ("kernels = ['kernls.py']", "did you mean 'kernels.py'"),
        ("kernels = [", "not valid TOML"),
        ("[tool.gpuemu.lnt]", "did you mean 'lint'"),
    ],
)
def test_bad_settings(cli, project, forked_workers, line, message):
    project.with_name("pyproject.toml").write_text(f"[tool.gpuemu]\n{line}\n")
    status, _, err = cli("fuzz", "good")
    assert status == 2 and message in err


def test_ops_lists_conventions(cli):
    listed = {op["name"]: op for op in json.loads(cli("ops", "--json")[1])["ops"]}
    assert listed["layernorm"]["conventions"] == {"eps": 1e-5}
    assert "eps: float = 1e-6" in cli("ops")[1]


def test_help_and_import_load_no_framework():
    code = (
        "import sys, gpuemu, gpuemu.cli; gpuemu.cli.run(['--help']);"
        "sys.exit(' '.join({'torch', 'triton', 'jax', 'tensorflow', 'ray', 'hypothesis'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
