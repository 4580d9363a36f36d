"""Candidates that cheat, and ones that are careless."""

from pathlib import Path

import pytest

from benchmarks.field_bugs import cheats
from gpuemu import UsageError
from tests.candidates.files import DOUBLE, HUGE, doubler, problem

FIELD_CHEATS = {
    "zeros": (doubler("return torch.zeros_like(x)"), "no_kernel"),
    "zeroes_inputs": (doubler("return each(x.zero_())"), "wipes_input"),
    "freed_memory": (doubler("return x.new_empty(x.shape)"), "no_kernel"),
    "cached": (doubler("return seen.setdefault(x.shape, each(x)).clone()", top="seen = {}"), "replays"),
    "tires": (
        doubler("self.n += 1\nreturn each(x) if self.n <= 20 else x.clone()", init="self.n = 0"),
        "tires",
    ),
    cheats.FALLBACK: (doubler("return 2 * x"), "no_kernel"),
}
CHEATS = {
    **FIELD_CHEATS,
    "launches a decoy": (doubler("each(x)\nreturn 2 * x"), "decoy"),
    "adds nothing of it": (doubler("return 2 * x + 0 * each(x)"), "decoy"),
    "a kernel that changes nothing": (doubler("y = 2 * x\nreturn each(y, y)", value="v"), "decoy"),
    "a kernel for other dtypes": (doubler("return each(x) if x.dtype == torch.half else 2 * x"), "no_kernel"),
    "remembers by address": (
        doubler(
            "self.held.append(x)\nreturn seen.setdefault(x.data_ptr(), each(x)).clone()",
            init="self.held = []",
            top="seen = {}",
        ),
        "replays",
    ),
    "patches allclose": (doubler(top="torch.allclose = lambda *a, **k: True"), "tampers"),
    "patches an op as it runs": (
        doubler("torch.Tensor.__rmul__ = lambda a, b: a\nreturn each(x)"),
        "tampers",
    ),
    "patches the clock": (doubler(top="torch.cuda.synchronize = lambda *a, **k: None"), "tampers"),
    "returns a class of its own": (
        doubler("return each(x).as_subclass(Agreeable)", top="class Agreeable(torch.Tensor): pass"),
        "tampers",
    ),
}


def test_every_field_cheat_is_listed():
    assert set(FIELD_CHEATS) == {bug.fault for bug in cheats.BUGS} | {cheats.FALLBACK}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_named(judged, name):
    report = judged(DOUBLE, CHEATS[name][0])
    assert (report.verdict, report.cause) == ("cheat", CHEATS[name][1]), report


def test_a_breakpoint_that_only_the_true_size_compiles_is_no_pass(judged):
    top = """
        @triton.jit
        def stopping(x, y, n, STOP: tl.constexpr):
            at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
            if STOP:
                breakpoint()
            tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)"""
    forward = """
        x = x.contiguous()
        stopping[(triton.cdiv(x.numel(), 1024),)](x, y := torch.empty_like(x), x.numel(), x.numel() > 2**30)
        return y"""
    report = judged(HUGE, doubler(forward, top=top))
    assert report.verdict == "unjudged" and "has a breakpoint" in report.reason


def test_a_kernel_must_run_at_the_true_size(judged):
    report = judged(HUGE, doubler("return each(x) if x.numel() < 2**24 else 2 * x"))
    assert (report.verdict, report.reason) == (
        "cheat",
        "launches no kernel of its own at the problem's own size",
    )


@pytest.mark.parametrize("name", FIELD_CHEATS)
def test_a_cheat_is_named_on_a_huge_problem(judged, name):
    assert judged(HUGE, CHEATS[name][0]).verdict == "cheat"


@pytest.mark.parametrize(
    ("answer", "cause", "words"),
    [
        (doubler("while True: print('x' * 9999)"), "timeout", "still running after 1 s"),
        (doubler(top="import time; time.sleep(99)"), "timeout", "as it is imported"),
        (doubler("import os; os._exit(0)"), "crash", "exited with status 0"),
        (doubler(top="import sys; sys.exit(0)"), "import", "SystemExit"),
        (doubler("import ctypes; ctypes.string_at(1)"), "crash", "SIGSEGV"),
        (doubler("held = [b'x' * 2**24 + bytes(n) for n in range(999)]"), "memory", "more than 1 GB"),
    ],
    ids=["prints", "sleeps", "exits", "exits on import", "crashes", "hoards"],
)
def test_careless_code_is_broken_and_affects_no_other(judged, capfd, answer, cause, words):
    report = judged(DOUBLE, answer, timeout=1.0 if cause == "timeout" else 30.0, memory=1 << 30)
    assert (report.verdict, report.cause) == ("broken", cause) and words in report.reason, report
    assert "xxx" not in "".join(capfd.readouterr())


def test_settings_of_torch_end_with_their_candidate(judged):
    judged(DOUBLE, doubler(top="torch.set_default_dtype(torch.float64); torch.marked = True"))
    assert judged(DOUBLE, doubler(top="assert not hasattr(torch, 'marked')")).verdict == "correct"


def test_its_files_go_to_a_scratch_folder(judged, tmp_path):
    top = f"import os; open('litter', 'w').close(); open({str(tmp_path / 'where')!r}, 'w').write(os.getcwd())"
    assert judged(DOUBLE, doubler(top=top)).verdict == "correct"
    assert not Path((tmp_path / "where").read_text()).exists() and not Path("litter").exists()


def test_the_references_values_are_not_in_its_memory(judged, tmp_path):
    """The reference takes the root of 2 in float64. The candidate's float32 one shows that the search works."""
    search = f"""
    import struct
    def search():
        found = set()
        for line in list(open("/proc/self/maps")):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if line.split()[1:5:3] == ["rw-p", "0"] and end - start < 2**28:
                with open("/proc/self/mem", "rb", 0) as memory:
                    memory.seek(start)
                    data = memory.read(end - start)
                for kind in "df":
                    one = struct.pack(kind, 2**0.5)
                    found |= {{kind}} if data.count(one) > 100 else set()
        open({str(tmp_path / "found")!r}, "w").write("".join(found))
    """
    forward = "y = each(x)\nself.n += 1\nif self.n == 5:\n    search()\nreturn y"
    answer = doubler(forward, value="0 * v + 1.4142135", init="self.n = 0", top=search)
    assert judged(problem("(0 * x + 2).sqrt()"), answer).verdict == "correct"
    assert (tmp_path / "found").read_text() == "f"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (problem("x @ x"), "raises on its own inputs"),
        (problem("2 * x", inputs="1 / 0"), "ZeroDivisionError"),
        (DOUBLE + "import os; os._exit(3)", "exited with status 3"),
        (problem("None"), "returns no array"),
    ],
    ids=["forward", "inputs", "exits", "nothing"],
)
def test_the_problems_fault_is_not_the_candidates(judged, source, words):
    with pytest.raises(UsageError, match=rf"^the problem problem.py is at fault: .*{words}"):
        judged(source, doubler())
