"""What compute-sanitizer says of the faults in tests/cuda/faults, and of their correct twins.

python benchmarks/cuda_faults.py --save FILE [NAME...]    measure, on an sm_90 GPU with the CUDA toolkit
python benchmarks/cuda_faults.py                          count the record in tests/cuda/faults, anywhere

The tools' reports go into a .log beside FILE. tests/cuda/faults/test_faults.py runs the same programs emulated.
Faults that may hang a GPU are left out here.
"""

import argparse
import collections
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.cuda.faults.catalogue import FOLDER, TOOLS, cases, recorded

SECONDS = 25
GROUPS = 3
OPTIONS = {"memcheck": ["--destroy-on-device-error", "kernel"]}


def output_of(command):
    """And whether it ended in time."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return output.read(), process.returncode is not None


def run(program, group, tool, log):
    """Each case's own verdict, and whether the tool reported on it.

    Starting CUDA is most of the cost, so cases share a process until one of them spoils its context.
    A report is told by its kernel or host frame, which are in the case's namespace.
    """
    prefix = (
        ["compute-sanitizer", "--tool", tool, "--print-limit", "0", *OPTIONS.get(tool, [])] if tool else []
    )
    results = {}
    while waiting := [case for case in group if (case, tool) not in results]:
        command = [*prefix, str(program), group[0].variant, *(case.name for case in waiting)]
        output, in_time = output_of(command)
        with log.open("a") as file:
            file.write(f"$ {' '.join(command)}\n{output}")
        verdicts = dict(re.findall(r"(\w+) is (right|wrong)$", output, re.MULTILINE))
        if not (in_time and verdicts):
            unfinished = [case.name for case in waiting if case.name not in verdicts]
            verdicts |= dict.fromkeys(unfinished[:1], "stopped")
        reported = set(re.findall(r"(\w+)::", "".join(re.findall(r"^=====.*", output, re.MULTILINE))))
        for case in waiting:
            if case.name in verdicts:
                results[case, tool] = verdicts[case.name], case.name in reported
    return results


def measure(chosen, folder, log):
    source, program = folder / "all.cu", folder / "all"
    source.write_text("".join(f'#include "{path}"\n' for path in sorted(FOLDER.glob("*.cu"))))
    subprocess.run(
        ["nvcc", "-arch=sm_90", "-lineinfo", "--split-compile=0", source, "-o", program], check=True
    )
    faults = [case for case in chosen if case.variant == "fault"]
    groups = [
        [case for case in chosen if case.variant == "correct"],
        *(faults[at::GROUPS] for at in range(GROUPS)),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(run, program, group, tool, log) for tool in (*TOOLS, "") for group in groups]
    return collections.ChainMap(*(job.result() for job in jobs))


def save(path, names):
    chosen = [case for case in cases() if not case.may_hang and (case.name in names or not names)]
    with tempfile.TemporaryDirectory() as folder:
        results = measure(chosen, Path(folder), path.with_suffix(".log"))
    gpu = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
    version = subprocess.check_output(["compute-sanitizer", "--version"], text=True).splitlines()[-1]
    lines = [
        f"# benchmarks/cuda_faults.py on an {gpu.strip()}; compute-sanitizer {version}",
        "# The case, its own check without a tool, and the tools that flagged it.",
    ]
    for case in chosen:
        tools = [tool for tool in TOOLS if results[case, tool][1]]
        tools += [f"{tool}-stopped" for tool in TOOLS if results[case, tool][0] == "stopped"]
        lines.append(f"{case!s:56}{results[case, ''][0]} {' '.join(tools)}".rstrip())
    path.write_text("\n".join(lines) + "\n")


def show():
    record = recorded()
    rows = collections.defaultdict(list)
    for case in cases():
        if str(case) in record:
            rows[case.kind or "correct"].append(record[str(case)])
    print(f"{'':20}{'cases':>6}{'right anyway':>14}{'flagged':>9}")
    for kind, results in sorted(rows.items()):
        right = sum(alone == "right" for alone, _ in results)
        flagged = sum(any(tool in TOOLS for tool in tools) for _, tools in results)
        print(f"{kind:20}{len(results):6}{right:14}{flagged:9}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--save", type=Path)
    parser.add_argument("names", nargs="*", help="only these cases")
    options = parser.parse_args()
    if options.save:
        save(options.save, options.names)
    else:
        show()
