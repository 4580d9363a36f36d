"""What a stopped launch looks like from Python, and the words for what the sanitizer found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuemu_core.base.errors import KernelFault, Kind
from gpuemu_device.sanitizer.layout import ADDRESS_MASK, ORIGIN_BITS, TAG_SHIFT, UNDEFINED, Note, Status
from gpuemu_device.sanitizer.regions import Entry, Regions
from gpuemu_triton.engine.lowering.executable import Executable
from gpuemu_triton.engine.lowering.tiles import Tile
from gpuemu_triton.ir.constants import storage_dtype
from gpuemu_triton.ir.flow import LOADS
from gpuemu_triton.ir.model import Op, Type

Grid = tuple[int, int, int]
_VERBS = {**dict.fromkeys(LOADS, "loads"), "tt.store": "stores"}


@dataclass(frozen=True)
class Scene:
    """What is fixed for a launch."""

    code: Executable
    grid: Grid
    regions: Regions
    notes: np.ndarray
    doubts: list[str] = field(default_factory=list)
    rehearsed: int | None = None  # the one program to run, without letting it change anything

    def program_id(self, number: int) -> Grid:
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
                view, tag = entry.view, self.regions.entries.index(entry) + 1
                start = (tag << TAG_SHIFT) + view.buffer.address + view.offset * view.itemsize
                details["offset"] = (pointer - start) // op.operands[0].type.pointee.itemsize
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

    def warnings(self) -> tuple[str, ...]:
        found = list(self.doubts)
        for site in np.flatnonzero(self.notes[:, Note.STRAY]):
            pointer, program = self.notes[site, : Note.UNDEFINED].tolist()
            details = self.details(self.code.sites[site], program, pointer)
            found.append(
                f"{details['kernel']} at {details['file']}:{details['line']} loads outside the elements of "
                f"{details['argument']}, though inside its allocation"
            )
        return tuple(dict.fromkeys(found))


def _where(details: dict[str, Any]) -> str:
    return f"{details['kernel']} at {details['file']}:{details['line']}, program {tuple(details['program'])}"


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

    def fault(self, kind: Kind, text: str, pointer: int | None = None, **extra: Any) -> KernelFault:
        details = self.scene.details(self.op, self.program, pointer)
        return KernelFault(kind, f"{_where(details)}: {text}", details | extra)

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

    def show(self, text: str) -> None:
        if self.scene.rehearsed is None:
            print(text)

    def assertion(self, message: str) -> None:
        raise self.fault("crash", f"device_assert failed: {message}", assertion=message)

    def undefined_use(self, taints: np.ndarray, use: str) -> None:
        origin = self.scene.origin(int(np.bitwise_or.reduce(taints, axis=None))) or {}
        if "race" in origin:
            raise self.fault("race", f"a value that a race decided {use}: {origin['race']}")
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
        text = f"{self._access(pointer)}: the offset wrapped around in int32; compute it in int64"
        raise self.fault("out_of_bounds", text, pointer, wrapped=True)

    def access_fault(self, status: Status, pointer: int, rival: int) -> KernelFault:
        entry, access = self.scene.entry(self.op, pointer), self._access(pointer)
        if status is Status.MISALIGNED:
            return self.fault("crash", f"{access}, which is a misaligned address", pointer)
        if status in (Status.RACE_WITH_READ, Status.RACE_WITH_WRITE):
            other, did = (
                self.scene.program_id(rival),
                "reads" if status is Status.RACE_WITH_READ else "writes",
            )
            text = f"{access}, which program {other} {did} with no atomic or lock to order the two"
            return self.fault("race", text, pointer, other_program=list(other))
        if entry is None:
            return self.fault("out_of_bounds", f"{access}, which is in no tensor", pointer)
        tensor = f"shape {list(entry.view.shape)}, strides {list(entry.view.strides)}"
        outside = (
            "outside its allocation" if status is Status.OUTSIDE_ALLOCATION else "not one of its elements"
        )
        return self.fault("out_of_bounds", f"{access}, which is {outside} ({tensor})", pointer)

    def _access(self, pointer: int) -> str:
        details, verb = (
            self.scene.details(self.op, self.program, pointer),
            _VERBS.get(self.op.name, "updates"),
        )
        if "argument" not in details:
            return f"{verb} address {pointer & ADDRESS_MASK:#x}"
        return f"{verb} {details['argument']} at offset {details['offset']}"
