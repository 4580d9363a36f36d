"""Records conformance suites on a real GPU of compute capability 9.0. It needs the driver, nvcc and numpy.

    python -m tests.ptx.conformance.record [SUITE ...] [--to FOLDER]

It rewrites each suite's record.txt. With --to it writes SUITE.txt there instead, and every output in full
as SUITE.npz, in which to look for a difference that a digest has shown.
"""

import argparse
import ctypes
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from gpuemu_cuda.toolchain import toolkit
from tests.ptx.conformance import harness, records

_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_LOG_BUFFER, _LOG_SIZE = 5, 6  # CU_JIT_ERROR_LOG_BUFFER and its size


class DriverError(Exception):
    pass


class Gpu:
    """The driver compiles the very PTX that the emulator runs."""

    def __init__(self):
        self._driver, context, name = ctypes.CDLL("libcuda.so.1"), c_void_p(), ctypes.create_string_buffer(99)
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetName", name, len(name), 0)
        self.name = name.value.decode()

    def _call(self, function, *arguments, log=None):
        if status := getattr(self._driver, function)(*arguments):
            raise DriverError(f"{function} gave error {status} {log.value.decode() if log else ''}")

    def load(self, ptx):
        module, log = c_void_p(), ctypes.create_string_buffer(4000)
        options = (ctypes.c_int * 2)(_LOG_BUFFER, _LOG_SIZE)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        self._call("cuModuleLoadDataEx", byref(module), ptx.encode(), 2, options, values, log=log)
        return module

    def run(self, module, case):
        kernel, output = c_void_p(), case.blank_output()
        self._call("cuModuleGetFunction", byref(kernel), module, case.symbol.encode())
        self._call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED, case.shared_bytes)
        pointers = [self._upload(case.input_bytes()), self._upload(output)]
        parameters = (c_void_p * 2)(*map(ctypes.addressof, pointers))
        launch = kernel, *case.grid, *case.block, case.shared_bytes, None, parameters
        if case.cooperative:
            self._call("cuLaunchCooperativeKernel", *launch)
        else:
            self._call("cuLaunchKernel", *launch, None)
        self._call("cuCtxSynchronize")
        self._call("cuMemcpyDtoH_v2", c_void_p(output.ctypes.data), pointers[1], c_size_t(output.nbytes))
        for pointer in pointers:
            self._call("cuMemFree_v2", pointer)
        return output

    def _upload(self, array):
        pointer = c_uint64()
        self._call("cuMemAlloc_v2", byref(pointer), c_size_t(max(array.nbytes, 1)))
        self._call("cuMemcpyHtoD_v2", pointer, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return pointer


def _run_until_fault(ptx, cases, answer):
    gpu, results = Gpu(), {}
    try:
        module = gpu.load(ptx)
    except DriverError as error:
        return answer.send((gpu.name, {case.name: str(error) for case in cases}))
    for case in cases:
        try:
            results[case.name] = gpu.run(module, case)
        except DriverError as error:
            results[case.name] = str(error)
            break
    return answer.send((gpu.name, results))


def _run_unit(suite, unit, ptx):
    """The GPU's name, and each kernel's output or error. A fault spoils its process, so each gets a new one."""
    results, context = {}, multiprocessing.get_context("fork")
    while waiting := [
        case for case in harness.cases_of(suite) if case.unit == unit and case.name not in results
    ]:
        ours, theirs = context.Pipe()
        child = context.Process(target=_run_until_fault, args=(ptx, waiting, theirs))
        child.start()
        theirs.close()
        gpu, found = ours.recv()
        child.join()
        results |= found
    return gpu, results


def record(suite, folder):
    """Returns whether every kernel ran."""
    cases, results = harness.cases_of(suite), {}
    units = list(dict.fromkeys(case.unit for case in cases))
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda unit: harness.ptx_of_unit(suite, unit), units))
    for unit, ptx in zip(units, texts, strict=True):
        gpu, found = _run_unit(suite, unit, ptx)
        results |= found
    outputs = {name: result for name, result in results.items() if not isinstance(result, str)}
    lines = [f"# {gpu}, nvcc {toolkit().nvcc_version}: python -m tests.ptx.conformance.record {suite}"]
    lines += [records.line_of(case, outputs[case.name]) for case in cases if case.name in outputs]
    (folder / f"{suite}.txt" if folder else records.path_of(suite)).write_text("\n".join(lines) + "\n")
    if folder:
        np.savez_compressed(folder / f"{suite}.npz", **outputs)
    print(f"{suite}: recorded {len(outputs)} of {len(cases)} kernels on {gpu}")
    for error, name in {error: name for name, error in results.items() if name not in outputs}.items():
        print(f"{name}: {error}")
    return len(outputs) == len(cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(harness.SUITES)}")
    parser.add_argument("--to", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(harness.SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    if arguments.to:
        arguments.to.mkdir(parents=True, exist_ok=True)
    complete = [record(suite, arguments.to) for suite in arguments.suites or harness.SUITES]
    return 0 if all(complete) else 1


if __name__ == "__main__":
    sys.exit(main())
