"""Pinning the calling thread and setting its memory policy. Threads and processes it starts inherit both."""

from __future__ import annotations

import ctypes
import errno
import operator
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gpuemu_core.sdk.basics import UsageError, unknown
from gpuemu_numa.machine import require_linux, topology
from gpuemu_numa.ranges import LARGEST, format_list, parse_list

Numbers = int | str | Iterable[int]

# include/uapi/linux/mempolicy.h
_MODES = {"default": 0, "preferred": 1, "bind": 2, "interleave": 3, "local": 4}
_MPOL_F_MEMS_ALLOWED = 4
# glibc wraps neither call, and libnuma is missing from most images. (get_mempolicy, set_mempolicy):
_SYSCALLS = {
    "x86_64": (239, 238),
    "aarch64": (236, 237),
    "riscv64": (236, 237),
    "loongarch64": (236, 237),
    "ppc64le": (260, 261),
    "s390x": (269, 270),
}
_MAX_NODES = 1024  # NODES_SHIFT is at most 10
_WORD = 8 * ctypes.sizeof(ctypes.c_ulong)
_Mask = ctypes.c_ulong * (_MAX_NODES // _WORD)


@contextmanager
def pinned(cpus: Numbers | None = None, *, node: int | None = None) -> Iterator[None]:
    """Run the calling thread on these CPUs, or on a node's, and restore its affinity on exit."""
    require_linux()
    before = os.sched_getaffinity(0)
    pin(cpus, node=node)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def memory_policy(mode: str, nodes: Numbers = ()) -> Iterator[None]:
    """Place the pages that the calling thread first touches, and restore its policy on exit.

    `bind` and `interleave` take nodes, `preferred` takes one, `local` and `default` take none.
    """
    before = _get_policy()
    set_policy(mode, nodes)
    try:
        yield
    finally:
        _set_policy(*before)


def pin(cpus: Numbers | None = None, *, node: int | None = None) -> None:
    if (cpus is None) == (node is None):
        raise UsageError("give either cpus or node")
    wanted = set(topology().node(node).cpus if node is not None else _numbers(() if cpus is None else cpus))
    if not wanted:
        raise UsageError("the list of CPUs is empty" if node is None else f"node {node} has no CPUs")
    before = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, wanted)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise UsageError(f"no permission to pin a thread: {error.strerror}") from None
        refused = wanted
    else:
        # The kernel silently drops CPUs that it cannot give. That suits a node, but not a list.
        refused = wanted - os.sched_getaffinity(0) if node is None else set()
    if refused:
        os.sched_setaffinity(0, before)
        raise UsageError(f"cannot run on CPU {format_list(refused)}: absent, offline or outside the cpuset")


def set_policy(mode: str, nodes: Numbers = ()) -> None:
    if mode not in _MODES:
        raise unknown("memory policy", mode, _MODES)
    wanted = _numbers(nodes)
    if mode in ("default", "local"):
        if wanted:
            raise UsageError(f"the {mode} policy takes no nodes")
    elif not wanted or (mode == "preferred" and len(wanted) > 1):
        raise UsageError(f"the {mode} policy needs {'one node' if mode == 'preferred' else 'nodes'}")
    allowed = _get_policy(_MPOL_F_MEMS_ALLOWED)[1]
    if refused := set(wanted) - set(allowed):
        raise UsageError(
            f"cannot use the memory of node {format_list(refused)}; "
            f"this process may use node {format_list(allowed)}"
        )
    _set_policy(_MODES[mode], wanted)


def _numbers(given: Numbers) -> tuple[int, ...]:
    if isinstance(given, str):
        return parse_list(given)
    numbers = sorted(set(map(operator.index, given if isinstance(given, Iterable) else [given])))
    if numbers and not 0 <= numbers[0] <= numbers[-1] <= LARGEST:
        raise UsageError(f"CPUs and nodes are numbered from 0 to {LARGEST}, not {given!r}")
    return tuple(numbers)


def _get_policy(flags: int = 0) -> tuple[int, tuple[int, ...]]:
    mode, mask = ctypes.c_int(), _Mask()
    _syscall(0, ctypes.addressof(mode), ctypes.addressof(mask), _MAX_NODES + 1, 0, flags)
    return mode.value, tuple(node for node in range(_MAX_NODES) if mask[node // _WORD] >> node % _WORD & 1)


def _set_policy(mode: int, nodes: tuple[int, ...]) -> None:
    mask = _Mask()
    for node in nodes:
        mask[node // _WORD] |= 1 << node % _WORD
    _syscall(1, mode, ctypes.addressof(mask), _MAX_NODES + 1)  # the kernel reads one bit fewer than told


def _syscall(which: int, *arguments: int) -> None:
    require_linux()
    machine = os.uname().machine
    if machine not in _SYSCALLS or _WORD != 64:
        raise UsageError(f"memory policies are not supported on {_WORD}-bit {machine}")
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(*map(ctypes.c_long, (_SYSCALLS[machine][which], *arguments))) == 0:
        return
    code = ctypes.get_errno()
    if code in (errno.EPERM, errno.EACCES):
        raise UsageError(
            "no permission to set a memory policy; a container needs CAP_SYS_NICE (--cap-add SYS_NICE)"
        )
    if code == errno.ENOSYS:
        raise UsageError("this kernel has no memory policies: it was built without NUMA")
    raise UsageError(f"the kernel refused the memory policy: {os.strerror(code)}")
