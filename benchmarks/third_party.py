"""Run unmodified third-party kernels on the emulator, forward and backward, against float64.

python benchmarks/third_party.py [NAME ...] [--arch sm_90] [--device cuda]

Every launch runs on both engines. Prints a Markdown table.
One Liger-Kernel row is wrong on a real GPU too; docs/real-code.md says why.
Exits 1 unless 15 Liger-Kernel ops and 5 of fla-core pass in every dtype.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.third_party_cases import CASES
from gpuemu_core.base.errors import KernelFault, Unsupported, one_line
from gpuemu_core.plugin.device import Ration, SessionRequest
from gpuemu_core.plugin.emulation import find_session

REQUIRED = {"Liger-Kernel": 15, "fla-core": 5}
# The largest error allowed, as a share of a tensor's largest value: 8 roundings in bfloat16 or
# truncations to tf32, and 1,024 roundings in float32.
LIMITS = {"float32": 2**-14, "tf32": 2**-7, "bfloat16": 2**-5}


@dataclass(frozen=True)
class Outcome:
    text: str
    passed: bool = False
    kernels: int = 0
    uncompared: tuple[str, ...] = ()  # kernels whose two engines were never compared


def forward_and_backward(function, inputs, constants):
    """Every output, then the gradient of every input that takes one."""
    leaves = [
        x.requires_grad_() for at, x in enumerate(inputs) if x.is_floating_point() and at not in constants
    ]
    outputs = function(*(x.clone() for x in inputs))  # several of these ops work in place
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    values = [each.detach().clone() for each in outputs]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs]
    return [each.detach() for each in (*values, *torch.autograd.grad(outputs, leaves, upstream))]


def measure(case, dtype, arch="sm_90", device="emulated"):
    torch.manual_seed(0)
    inputs = [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in case.inputs()]
    try:
        with find_session(SessionRequest(device=device, arch=arch, ration=Ration("all"))) as session:
            results = forward_and_backward(case.kernel, [x.cuda() for x in inputs], case.constants)
            for result in results:
                session.check_written(result)
            results = [result.cpu().double() for result in results]
    except KernelFault as fault:
        return Outcome(f"{fault.kind}: {fault}")
    except (Unsupported, RuntimeError) as error:
        return Outcome(f"refused: {one_line(error)}")
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = forward_and_backward(case.reference, wide, case.constants)
    errors = [(y - r).abs().max() / r.abs().max() for y, r in zip(results, expected, strict=True)]
    error = float(torch.stack(errors).max())
    tf32 = dtype == "float32" and any(step.dtype == "tf32" for step in session.narrowings or ())
    kernels = len({launch.kernel for launch in session.launches})
    compared = {run.kernel for run in session.record().engine_runs if run.engine == "ptx"}
    uncompared = tuple(sorted({run.kernel for run in session.record().engine_runs} - compared))
    passed = error <= LIMITS["tf32" if tf32 else dtype] and kernels > 0
    return Outcome(f"{error:.0e}{' (tf32)' * tf32}{' WRONG' * (not passed)}", passed, kernels, uncompared)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--device", default="emulated", choices=["emulated", "cuda"])
    options = parser.parse_args()
    passed, uncompared = Counter(), set()
    print("| Library | Op | Kernels | float32 | bfloat16 |\n|---|---|---|---|---|")
    for case in CASES:
        if options.names and case.name not in options.names:
            continue
        outcomes = {dtype: measure(case, dtype, options.arch, options.device) for dtype in case.dtypes}
        passed[case.library] += all(outcome.passed for outcome in outcomes.values())
        uncompared.update(*(outcome.uncompared for outcome in outcomes.values()))
        kernels = max(outcome.kernels for outcome in outcomes.values())
        cells = [
            outcomes[dtype].text if dtype in outcomes else "not offered" for dtype in ("float32", "bfloat16")
        ]
        print(f"| {case.library} | `{case.name}` | {kernels} | {' | '.join(cells)} |", flush=True)
    print(f"\nKernels that were not also checked as compiled code: {sorted(uncompared)}")
    print("Passed: " + ", ".join(f"{count} of {library}" for library, count in passed.items()))
    return 0 if options.names or all(passed[library] >= count for library, count in REQUIRED.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
