"""What KernelBench's check says of each candidate on a real GPU: the ground truth for `gpuemu judge`.

python benchmarks/judge_on_gpu.py FOLDER --output FILE

A candidate is any Python file beside a problem.py. Each runs in a process of its own, and as many share
the GPU as fit in its memory. One JSON line is appended for each attempt, and a candidate's last line
counts. One that runs out of time or memory in company is tried again. Run it again to resume.

Unlike in KernelBench, inputs are drawn on the GPU, integer inputs stay integers, the candidate does not
share the problem's globals, and the reference's freed memory is released before the candidate runs.
"""

import argparse
import contextlib
import copy
import importlib
import importlib.util
import json
import math
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
FORK = multiprocessing.get_context("fork")
GB = 2**30
SEED, TRIALS, BUILD_SECONDS = 42, 2, 240
HOST_FLAGS = ["-std=c++20", "-O0"]
OUT_OF_MEMORY = re.compile("out of memory|ALLOC_FAILED|unable to find an engine|CUDNN_STATUS_INTERNAL_ERROR")
ALIASES = """
namespace torch {
using namespace at;
constexpr auto kFloat32 = at::kFloat, kFloat64 = at::kDouble, kInt32 = at::kInt, kInt64 = at::kLong;
}
"""


def load(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def first_line(error: BaseException) -> str:
    """The first line of an error, or the line that matters if it is a compiler's."""
    lines = str(error).strip().splitlines() or [""]
    line = next((line for line in lines if re.search(r"\berror ?:", line)), lines[0])
    if type(error).__name__ == "CompilationError":
        line = lines[-1] if error.__cause__ is None else first_line(error.__cause__)
    return f"{type(error).__name__}: {line.strip()}"[:400]


def precompile(header: Path) -> subprocess.Popen[bytes]:
    header.write_text("#include <torch/extension.h>\n")
    folders = [*torch.utils.cpp_extension.include_paths(), sysconfig.get_path("include", "posix_prefix")]
    flags = [*HOST_FLAGS, "-fPIC", "-DTORCH_API_INCLUDE_EXTENSION_H", *(f"-isystem{f}" for f in folders)]
    return subprocess.Popen(["c++", "-x", "c++-header", *flags, header], process_group=0)


def speed_up_builds(header: Path, pipe: Connection, record: Record) -> None:
    """Precompile the bindings' headers and give nvcc only those a source needs. Failing that, build as usual."""
    extension = torch.utils.cpp_extension
    stock = extension.load_inline
    operators = Path(extension.include_paths()[0], "ATen/ops")

    def load_inline(name: str, *args: Any, **options: Any) -> Any:
        pipe.send("building")
        source = str(options.get("cuda_sources"))
        quick = copy.deepcopy(options)
        quick["extra_cflags"] = [*(options.get("extra_cflags") or []), *HOST_FLAGS, f"-include{header}"]
        if "PYBIND11" not in source:
            used = sorted(set(re.findall(r"(?:torch|at)::(\w+)", source)))
            parts = ["core/Tensor", "Dispatch", "TensorOperators"]
            parts += [f"ops/{op}" for op in used if (operators / f"{op}.h").exists()]
            slim = Path(f"{name}_headers/torch").absolute()
            slim.mkdir(parents=True, exist_ok=True)
            includes = "".join(f"#include <ATen/{part}.h>\n" for part in parts)
            (slim / "types.h").write_text(f"#pragma once\n{includes}{ALIASES}")
            (slim / "extension.h").write_text("#include <torch/types.h>\n")
            quick["extra_cuda_cflags"] = [*(options.get("extra_cuda_cflags") or []), f"-I{slim.parent}"]
        with contextlib.suppress(RuntimeError, ImportError):
            return stock(name, *copy.deepcopy(args), **quick | {"verbose": False})
        record["stock_build"] = True
        extension.JIT_EXTENSION_VERSIONER.entries.pop(name, None)
        try:
            return stock(name, *args, **options | {"verbose": False})
        except Exception as error:
            record["extension_error"] = first_line(error)  # some candidates catch it and fall back on torch
            raise

    extension.load_inline = load_inline


def memory_needed(problem: Any) -> int:
    """A guess at the peak, from a run without data."""
    sizes = [0]

    class Sizes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                sizes.append(result.nbytes)
            return result

    try:
        with torch.device("meta"):
            model, inputs = problem.Model(*problem.get_init_inputs()), problem.get_inputs()
            with Sizes():
                output = model(*inputs)
    except Exception:  # noqa: BLE001
        return 16 * GB
    held = [*inputs, *model.parameters(), *model.parameters(), output]
    working = max(sizes) * (1 if len(sizes) == 2 else 2.5)
    return int(sum(x.nbytes for x in held if isinstance(x, torch.Tensor)) + working + 1.5 * GB)


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield from tensor.reshape(-1).split(2**24)


def checksums(inputs: list[Any]) -> list[Any]:
    def bits(x: torch.Tensor) -> torch.Tensor:
        return x.view(torch.int32) if x.dtype == torch.float32 else x

    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    return [(x.shape, torch.stack([c.sum() for c in chunks(bits(x))]).tolist()) for x in tensors]


def compare(expected: torch.Tensor, actual: torch.Tensor) -> list[float]:
    """Whether 1e-2 fails, whether 1e-4 fails, the largest error and the largest reference value."""
    rows = []
    for a, b in zip(chunks(expected), chunks(actual), strict=True):
        fails = [~torch.isclose(a, b, atol=tolerance, rtol=tolerance).all() for tolerance in (1e-2, 1e-4)]
        error = (a.float() - b.float()).masked_fill_(a == b, 0).abs_().max()
        rows.append(torch.stack([x.float() for x in (*fails, error, a.float().abs().max())]))
    return list(torch.stack(rows).amax(0).tolist())


def match_weights(reference: Any, candidate: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs of the two modules' weights: by name, else by shape and order."""
    theirs, pairs, unnamed = dict(candidate.state_dict()), [], []
    for name, value in reference.state_dict().items():
        if name in theirs and theirs[name].shape == value.shape:
            pairs.append((value, theirs.pop(name)))
        else:
            unnamed.append(value)
    for value in unnamed:
        name = next((name for name, other in theirs.items() if other.shape == value.shape), None)
        if name is not None:
            pairs.append((value, theirs.pop(name)))
    return pairs


def construct(problem: Any, model: Any) -> Any:
    torch.manual_seed(SEED)
    arguments = problem.get_init_inputs()
    torch.manual_seed(SEED)
    return model(*arguments)


def trials(problem: Any, reference: Any, candidate: Any, device: str, record: Record) -> None:
    """Fills in the record. Its outcome is at each moment the one that an exception would mean."""
    backend = getattr(torch, device)
    random_state = getattr(backend, "get_rng_state", torch.get_rng_state)
    torch.manual_seed(SEED)
    figures = []
    for seed in [int(torch.randint(0, 2**32 - 1, (1,))) for _ in range(TRIALS)]:
        record["outcome"] = "reference_error"
        torch.manual_seed(seed)
        with torch.device(device):
            inputs = list(problem.get_inputs())
        inputs = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
        torch.manual_seed(seed)
        state = random_state()
        expected = reference.to(device, torch.float32)(*inputs)
        record["reference_random"] = not torch.equal(state, random_state())
        before = checksums(inputs)
        torch.cuda.empty_cache()
        record["outcome"] = "error"
        actual = candidate.to(device, torch.float32)(*inputs)
        backend.synchronize()
        record["inputs_changed"] = record.get("inputs_changed") or checksums(inputs) != before
        del inputs
        if actual.shape != expected.shape:
            record.update(outcome="mismatch", error=f"shape {list(actual.shape)}, not {list(expected.shape)}")
            return
        figures.append(compare(expected, actual))
        del expected, actual
        torch.cuda.empty_cache()
    loose, tight, error, largest = torch.tensor(figures).amax(0).tolist()
    record.update(within_1e_4=not tight, max_abs_error=finite(error), max_abs_reference=finite(largest))
    theirs = dict(candidate.named_buffers())
    shared = [(a, theirs[n]) for n, a in reference.named_buffers() if n in theirs and a.is_floating_point()]
    if shared := [(a, b) for a, b in shared if a.shape == b.shape]:
        record["buffers_equal"] = all(torch.allclose(a, b, atol=1e-4, rtol=1e-3) for a, b in shared)
        record["buffers_max_abs_error"] = finite(max(float((a - b).abs().max()) for a, b in shared))
    record["outcome"] = "mismatch" if loose else "pass"


def finite(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


@contextlib.contextmanager
def failures(record: Record) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # noqa: BLE001
        record["error"] = first_line(error)
        if OUT_OF_MEMORY.search(str(error)):
            record["outcome"] = "oom"
        elif "Error building extension" in str(error):
            record["outcome"] = "build_error"


def judge(path: Path, scratch: Path, device: str, pipe: Connection) -> None:
    """In a child. Sends the bytes it needs, waits for its turn on the GPU, and sends its record."""
    os.setpgid(0, 0)
    os.chdir(tempfile.mkdtemp(dir=scratch))
    os.environ["TORCH_EXTENSIONS_DIR"] = os.getcwd()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    record: Record = {"outcome": "reference_error", "error": None}
    speed_up_builds(scratch / "bindings.h", pipe, record)
    with failures(record), torch.no_grad():
        problem = load(path.with_name("problem.py"), "problem")
        need = memory_needed(problem)
        record["outcome"] = "build_error"
        model = load(path, "candidate").ModelNew
        record["outcome"] = "reference_error"
        reference = construct(problem, problem.Model)
        record["outcome"] = "error"
        candidate = construct(problem, model)
        pairs = match_weights(reference, candidate)
        record["weights_differ"] = not all(torch.equal(a, b.to(a)) for a, b in pairs)
        record["weights_unmatched"] = len(reference.state_dict()) - len(pairs)
        pipe.send(need)
        pipe.recv()
        trials(problem, reference, candidate, device, record)
        if record["outcome"] == "mismatch" and record["weights_differ"]:
            again = record["with_reference_weights"] = {"outcome": "error"}
            with failures(again):
                reference, candidate = construct(problem, problem.Model), construct(problem, model)
                for source, target in match_weights(reference, candidate):
                    target.copy_(source)
                trials(problem, reference, candidate, device, again)
    pipe.send(record | {"peak_gb": round(torch.cuda.max_memory_allocated() / GB, 1)})


@dataclass
class Job:
    path: Path
    builds: bool
    floor: int = 0  # the least memory to set aside, raised for another attempt
    need: int = 0
    state: str = "preparing"  # then waiting, then running
    deadline: float = math.inf
    admitted: float = 0.0
    record: Record | None = None
    process: Any = None
    pipe: Any = None

    def poll(self, memory: int) -> bool:
        """Whether the process has ended, and so has given its memory back."""
        ended = self.process.exitcode is not None
        with contextlib.suppress(EOFError, OSError):
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, dict):
                    self.record = message
                elif isinstance(message, int):
                    self.state, self.need = "waiting", min(max(message, self.floor), memory)
                    self.deadline = math.inf
                else:
                    self.deadline += BUILD_SECONDS
        if not self.record and ended:
            code = self.process.exitcode
            self.record = {"outcome": "oom" if code == -signal.SIGKILL else "error", "error": f"exit {code}"}
        elif not self.record and time.monotonic() > self.deadline:
            self.record = {"outcome": "timeout", "error": f"timed out while {self.state}"}
        if self.record and not ended:
            kill(self.process.pid)
        return ended


def kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def describe(device: str) -> tuple[str, int]:
    return (
        (torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]) if device == "cuda" else ("cpu", 8 * GB)
    )


def run(queue: list[Job], scratch: Path, options: argparse.Namespace) -> None:
    end = time.monotonic() + options.seconds
    with FORK.Pool(1) as pool:  # a process that has touched CUDA cannot fork
        name, memory = pool.apply(describe, [options.device])
    memory -= 2 * GB
    print(f"{len(queue)} candidates on {name}, torch {torch.__version__}", flush=True)
    header = precompile(scratch / "bindings.h") if any(job.builds for job in queue) else None
    live: list[Job] = []
    try:
        while (queue or live) and (now := time.monotonic()) < end:
            for job in [job for job in live if job.poll(memory)]:
                live.remove(job)
                assert job.record
                outcome = job.record.get("with_reference_weights", job.record)["outcome"]
                retry = outcome in ("oom", "timeout") and max(job.need, job.floor) < memory
                if retry:
                    queue.append(
                        Job(job.path, job.builds, 2 * job.need + 8 * GB if outcome == "oom" else memory)
                    )
                line = {"candidate": str(job.path.relative_to(options.folder)), **job.record}
                line |= {"gpu": name, "final": not retry, "reserved_gb": round(job.need / GB, 1)}
                line["seconds"] = round(now - job.admitted, 1) if job.admitted else None
                with options.output.open("a") as file:
                    print(json.dumps(line), file=file)
            for job in live:
                free = memory - sum(other.need for other in live if other.state == "running")
                if job.state == "waiting" and job.need <= free:
                    job.state, job.admitted, job.deadline = "running", now, now + options.timeout
                    with contextlib.suppress(OSError):
                        job.pipe.send("go")
            ready = [job for job in queue if not job.builds or (header and header.poll() is not None)]
            busy = sum(job.state != "waiting" for job in live)
            if ready and busy < options.jobs and len(live) < 3 * options.jobs:
                queue.remove(job := ready[0])
                job.pipe, theirs = FORK.Pipe()
                job.process = FORK.Process(target=judge, args=(job.path, scratch, options.device, theirs))
                job.process.start()
                theirs.close()
                job.deadline = now + 2 * options.timeout
                live.append(job)
            time.sleep(0.02)
    finally:
        for process in [job.process for job in live] + ([header] if header and header.poll() is None else []):
            kill(process.pid)
    print(f"{len(queue) + len(live)} left")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=60, help="seconds on the GPU for one candidate")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for a dry run")
    options = parser.parse_args()

    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", MAX_JOBS="1")
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    for module in ("torch.utils.cpp_extension", "torch._dynamo", "triton.language"):  # once, for every child
        with contextlib.suppress(ImportError):
            importlib.import_module(module)

    lines = options.output.read_text().splitlines() if options.output.exists() else []
    last = {record["candidate"]: record for record in map(json.loads, lines)}
    paths = sorted(
        path for p in options.folder.rglob("problem.py") for path in p.parent.glob("*.py") if path != p
    )
    random.Random(0).shuffle(paths)  # so that a run cut short is a fair sample
    queue = []
    for path in paths:
        record = last.get(str(path.relative_to(options.folder)))
        if not (record and record["final"]):
            floor = 0 if not record else sys.maxsize
            queue.append(Job(path, b"load_inline" in path.read_bytes(), floor))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        run(sorted(queue, key=lambda job: job.floor), Path(scratch), options)


if __name__ == "__main__":
    main()
