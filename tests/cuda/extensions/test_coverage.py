"""What a call into an extension reports of its kernels and of its host code."""

import linecache
from pathlib import Path

import torch

from gpuemu_core.plugin.device import SessionRequest
from gpuemu_core.plugin.emulation import find_session
from gpuemu_cuda.extensions.host_constants import host_constants
from gpuemu_cuda.extensions.lines import line_directive
from gpuemu_cuda.extensions.model import Extension, Source
from gpuemu_device.archs import ARCHS

HOST = """#include "tiles.h"
#define WIDE (45 * 64)
constexpr int64_t kLarge = 1 << 20;
__global__ void kernel(float* x, int n) { if (n == 555) x[0] = 0; }
void run(torch::Tensor x, int head) {  // n == 666
  TORCH_CHECK(x.dim() == 3, "777");
  const int n = x.size(2), blocks = (n + 255) / 256;
  if (n == WIDE &&
      x.size(0) % TILE == 17) fast<<<blocks, 512>>>(x.data_ptr<float>());
  else if (x.numel() > kLarge || (n & 7u) || n < LEAST) slow(0.5f);
  switch (head) {
    case 80: return launch(ceil_div(n, 0x30));
  }
}
"""


def recorded(work):
    with find_session(SessionRequest(records_coverage=True)) as session:
        work()
    return session.record().coverage


def variants(coverage, definition):
    lines = {
        each: linecache.getline(*each.site[:2]) for each in coverage.visits if each.site.kind == "variant"
    }
    (found,) = (each for each, line in lines.items() if definition in line)
    return set(found.outcomes)


def test_a_launch_names_its_instance_and_other_kernels_are_unreached(extension):
    coverage = recorded(lambda: extension.double_some(torch.ones(70, device="cuda"), 0))
    assert variants(coverage, " doubled(") == {"doubled<float>"}
    assert variants(coverage, " row_sums(") == set()
    assert [set(each.outcomes) for each in coverage.visits if each.site.kind == "branch"] == [
        {"true", "false"}
    ]
    assert [dict(each.values) for each in coverage.conditions] == [{"n": 70, "block0": 64}]
    assert (64, "divisor") in {(each.value, each.role) for each in coverage.constants}


def test_a_call_that_launches_nothing_still_shows_what_it_could_have(extension):
    coverage = recorded(lambda: extension.describe(torch.ones(2, device="cuda")))
    assert variants(coverage, " doubled(") == set()
    assert coverage.constants


def test_an_operator_records_like_a_function(extension):
    coverage = recorded(lambda: torch.ops.workshop.double_some(torch.ones(3, device="cuda").half(), 0))
    assert variants(coverage, " doubled(") == {"doubled<c10::Half>"}
    assert coverage.constants


def test_the_constants_of_host_code(tmp_path):
    (tmp_path / "tiles.h").write_text("const int TILE = 96;\ninline bool odd(int n) { return n == 99; }\n")
    source = Source(tmp_path / "a.cu", line_directive("user.py", 11) + HOST)
    found = host_constants(Extension("a", (source,), tmp_path, (), ("-DLEAST=24",), (), ARCHS["sm_90"]))
    assert {(Path(each.file).name, each.line, each.role, each.value) for each in found} == {
        ("tiles.h", 2, "size", 99),
        ("user.py", 17, "divisor", 256),
        ("user.py", 18, "size", 2880),
        ("user.py", 18, "divisor", 96),
        ("user.py", 18, "size", 17),
        ("user.py", 19, "size", 512),
        ("user.py", 20, "size", 1 << 20),
        ("user.py", 20, "divisor", 8),
        ("user.py", 20, "size", 24),
        ("user.py", 22, "size", 80),
        ("user.py", 22, "divisor", 48),
    }
