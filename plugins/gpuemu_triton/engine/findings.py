"""What a stopped launch looks like from Python, and which op and program a finding is about."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.sdk.basics import KernelFault, Kind
from gpuemu_device.launches import Grid
from gpuemu_device.sanitizer import findings
from gpuemu_device.sanitizer.layout import MISLED, ORIGIN_BITS, UNDEFINED, Note, Status
from gpuemu_device.sanitizer.regions import Entry, Regions
from gpuemu_device.sanitizer.selection import Selection
from gpuemu_triton.engine.lowering.executable import Executable
from gpuemu_triton.engine.lowering.tiles import Tensor, Tile
from gpuemu_triton.engine.trace.log import TileLog
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.descriptors import DEMANDS
from gpuemu_triton.ir.flow import LOADS
from gpuemu_triton.ir.model import Op, Type

_VERBS = {**dict.fromkeys(LOADS, "loads"), "tt.store": "stores"}


@dataclass(frozen=True)
class Scene:
    """What is fixed for a launch."""

    code: Executable
    grid: Grid
    regions: Regions
    notes: np.ndarray
    doubts: list[str] = field(default_factory=list)
    excused: set[int | None] = field(default_factory=set)  # see LaunchResult.excused_lines
    # By op: the last program in which a hint misled some of its lanes, and the words for that.
    false_hints: dict[Op, tuple[int, Callable[[], str]]] = field(default_factory=dict)
    rehearsed: int | None = None  # the one program to run, without letting it change anything
    selection: Selection | None = None
    log: TileLog | None = None

    def program_id(self, number: int) -> Grid:
        number = int(self.selection.order[number]) if self.selection else number
        width, height, _ = self.grid
        return number % width, number // width % height, number // width // height

    def details(self, op: Op, program: int, pointer: int | None = None) -> dict[str, Any]:
        details: dict[str, Any] = {
            "kernel": self.code.program.name,
            "file": op.location.file,
            "line": op.location.line,
            "program": list(self.program_id(program)),
        }
        if entry := self.entry(op, pointer):
            details["argument"] = entry.name
            if pointer is not None:
                details["offset"] = (pointer - self.regions.start_of(entry)) // op.operands[
                    0
                ].type.pointee.itemsize
        return details

    def entry(self, op: Op, pointer: int | None) -> Entry | None:
        """The tensor that an access goes through. A wild offset spoils the tag, so ask the IR first."""
        roots = self.code.program.flow.roots.get(op, frozenset())
        if len(roots) == 1 and None not in roots:
            named = next((entry for entry in self.regions.entries if entry.slot in roots), None)
            if named:
                return named
        return None if pointer is None else self.regions.entry_of(pointer)

    def origin(self, taint: int) -> dict[str, Any] | None:
        """The read of unwritten memory that a taint comes from."""
        for site, op in enumerate(self.code.sites):
            pointer, program = self.notes[site, Note.UNDEFINED :].tolist()
            if pointer and taint >> site % ORIGIN_BITS & 1:
                entry = self.entry(op, pointer)
                earlier = entry and entry.view.buffer.origin
                return dict(earlier or self.details(op, program, pointer))
        return None

    def excused_lines(self) -> frozenset[int | None]:
        """A load that strays from its view may meet a neighbour's store."""
        strays = self.notes[:, Note.STRAY].nonzero()[0]
        return frozenset({*self.excused, *(self.code.sites[site].location.line for site in strays)})

    def warnings(self) -> tuple[str, ...]:
        found = list(self.doubts)
        for site in self.notes[:, Note.STRAY].nonzero()[0]:
            pointer, program = self.notes[site, : Note.UNDEFINED].tolist()
            details = self.details(self.code.sites[site], program, pointer)
            found.append(
                f"{details['kernel']} at {details['file']}:{details['line']} loads outside the elements of "
                f"{details['argument']}, though inside its allocation"
            )
        return tuple(dict.fromkeys(found))


@dataclass(frozen=True)
class Call:
    """A program stopped at one op; an instruction's handler gets this."""

    scene: Scene
    op: Op
    program: int
    frame: np.ndarray

    @property
    def program_id(self) -> Grid:
        return self.scene.program_id(self.program)

    def array(self, tile: Tile) -> np.ndarray:
        return tile.array(self.frame)

    def is_defined(self, tensor: Tensor) -> np.ndarray:
        """Which lanes owe nothing to unwritten memory."""
        if tensor.taint is None or not self.scene.regions.tracking:
            return np.ones(tensor.shape, bool)
        return np.asarray(self.array(tensor.taint) & UNDEFINED & ~MISLED == 0)

    def fault(self, kind: Kind, text: str, pointer: int | None = None, **extra: Any) -> KernelFault:
        return findings.fault(kind, text, self.scene.details(self.op, self.program, pointer) | extra)

    def pointer_fault(self, kind: Kind, text: str, pointer: int, **extra: Any) -> KernelFault:
        access = findings.access(self._verb, pointer, self.scene.details(self.op, self.program, pointer))
        return self.fault(kind, f"{access}, {text}", pointer, **extra)

    def hint_fault(self, text: str, pointer: int | None = None) -> KernelFault:
        if pointer is None:
            return self.fault("crash", text, false_hint=True)
        return self.pointer_fault("crash", text, pointer, false_hint=True)

    def misleads(self, text: Callable[[], str]) -> None:
        self.scene.false_hints[self.op] = self.program, text

    def tag(self, addresses: np.ndarray, pointee: Type, name: str | None) -> None:
        distinct, places = np.unique(addresses, return_inverse=True)
        pointers = [
            self.scene.regions.tag(address, storage_dtype(pointee), name) for address in distinct.tolist()
        ]
        addresses[...] = np.array(pointers)[places].reshape(addresses.shape)

    def warn(self, text: str) -> None:
        message = f"{self.scene.code.program.name} at {self.op.location}: {text}"
        if message not in self.scene.doubts:
            self.scene.doubts.append(message)

    def assertion(self, message: str) -> None:
        if message in DEMANDS:
            raise self.fault("crash", message)
        raise self.fault("crash", f"device_assert failed: {message}", assertion=message)

    def undefined_use(self, taints: np.ndarray, use: str) -> None:
        if (taints & UNDEFINED == MISLED).any():
            found = self.scene.false_hints.items()
            op, (_, text) = max(found, key=lambda each: each[1][0] == self.program)
            raise self.hint_fault(f"{text()} at line {op.location.line}; a lane that this gets wrong {use}")
        origin = self.scene.origin(int(np.bitwise_or.reduce(taints, axis=None))) or {}
        if "race" in origin:
            raise self.fault(
                "race", f"a value that a race decided {use}: {origin['race']}", race=origin["race"]
            )
        source = (
            f" ({origin['argument']} at offset {origin['offset']}, loaded at line {origin['line']})"
            if origin
            else ""
        )
        known = {key: origin[key] for key in ("argument", "offset") if key in origin}
        raise self.fault(
            "uninitialised_read", f"a value from memory that was never written{source} {use}", **known
        )

    def tainted_address(self, taints: np.ndarray, pointers: np.ndarray) -> None:
        if (taints & UNDEFINED).any():
            self.undefined_use(taints, "is used as an address")
        pointer = int(pointers.flat[np.flatnonzero(taints)[0]])
        access = findings.access(self._verb, pointer, self.scene.details(self.op, self.program, pointer))
        text = f"{access}: the offset wrapped around in int32; compute it in int64"
        raise self.fault("out_of_bounds", text, pointer, wrapped=True)

    def access_fault(self, status: Status, pointer: int, rival: int) -> KernelFault:
        scene, details = self.scene, self.scene.details(self.op, self.program, pointer)
        entry = scene.entry(self.op, pointer)
        return findings.access_fault(status, self._verb, pointer, entry, details, scene.program_id(rival))

    @property
    def _verb(self) -> str:
        return _VERBS.get(self.op.name, "updates")
