"""The emulated device's view of one live call: a session of its own, inside the program's."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_core.sdk.kernels import Observation, Ration
from gpuemu_core.sdk.live import described
from gpuemu_device.recording import Recording, inside
from gpuemu_device.sessions.emulated import EmulatedSession
from gpuemu_device.torch_cuda import precision
from gpuemu_device.torch_cuda.storage import Allocation, known, on_device, unobserved, view_of
from gpuemu_triton.live.capture import unseen
from gpuemu_triton.live.tape import Slot, Tape


class CallSession(EmulatedSession):
    """Implements `plugin.live.Witness`."""

    def __init__(self, outer: Recording, inputs: Sequence[Any], limit: float) -> None:
        super().__init__(replace(outer.request, spans="block"), outer.arch)
        self._outer, self.tuning = outer, outer.tuning
        with unobserved():
            self._inputs = [each for each in map(_allocation, inputs) if each is not None]
        self.tape = Tape(self._inputs, limit)
        self._results: dict[str, tuple[Slot, int]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # As in a campaign, how an input was rounded before the call is no step of the kernel's.
        before = [(allocation, allocation.rounded) for allocation in self._inputs]
        for allocation in self._inputs:
            allocation.rounded = None
        try:
            with inside(self):
                yield
        finally:
            for allocation, rounded in before:
                allocation.rounded = precision.coarsest([rounded, allocation.rounded])
            self._hand_over()

    def run_op(self, call: Any, cuda: bool, run: Callable[[], Any]) -> Any:
        after = self._taped(lambda: self.tape.before_op(call, cuda))
        result = self._outer.run_op(call, cuda, run)  # A decorated kernel may call another.
        if after is not None:
            after(result)
        return result

    def before_launch(self, again: Callable[[Any], None] | None, arguments: Sequence[Any]) -> None:
        self._taped(lambda: self.tape.before_launch(again, arguments))
        self._outer.before_launch(again, arguments)

    def collect(self, results: Mapping[str, Any]) -> Mapping[str, KernelFault]:
        faults = {}
        with unseen():
            for name, result in results.items():
                if (allocation := _allocation(result)) is None:
                    continue
                # An argument may have been partly unwritten all along, as a cache is.
                if allocation not in self._inputs and (fault := self._undefined(result, allocation)):
                    faults[name] = fault
                if self._is_replayable:
                    self._results[name] = self.tape.slot(result), _checksum(result)
        self._inputs.clear()
        if not self._is_replayable:
            self.tape = Tape((), 0)
        return faults

    @property
    def nbytes(self) -> int:
        return self.tape.nbytes

    def replay(self, names: Sequence[str], rounds_loop_sums: bool) -> Observation:
        if not (self._results.keys() >= set(names) and self._is_faithful):
            return Observation()
        session = self._another(exact=True, rounds_loop_sums=rounds_loop_sums)
        try:
            results = self._played(session)
        except (KernelFault, Unsupported):
            return Observation(device=session.record())
        except Exception as error:  # noqa: BLE001 - a replay that crashed is no pass
            return Observation(error=KernelFault("crash", described(error)))
        wide = [
            session.exact_values(result) if result.is_floating_point() else np.array(view_of(result).values())
            for result in map(results.__getitem__, names)
        ]
        found = [values for values in wide if values is not None]
        return Observation(found if len(found) == len(names) else ())

    def _taped(self, step: Callable[[], Any]) -> Any:
        """What a tape cannot take, such as a sparse tensor, must not fail the program."""
        try:
            with unseen():
                return step() if self.tape.is_whole else None
        except Exception:  # noqa: BLE001
            self.tape.is_whole = False
            return None

    @property
    def _is_replayable(self) -> bool:
        return bool(self.launches) and self.tape.is_whole and not self.unseen

    @functools.cached_property
    def _is_faithful(self) -> bool:
        """Another thread, or numpy, can write to a tensor where no tape sees it."""
        with contextlib.suppress(Exception):
            results = self._played(self._another())
            return all(_checksum(results[name]) == real for name, (_, real) in self._results.items())
        return False

    def _played(self, session: Recording) -> dict[str, Any]:
        with inside(session), unobserved(), torch.no_grad():
            storages = self.tape.play(session)
            return {name: slot.over(storages) for name, (slot, _) in self._results.items()}

    def _another(self, **how: Any) -> EmulatedSession:
        """What it finds counts nowhere else."""
        return EmulatedSession(replace(self.request, spans="case", ration=Ration("none"), **how), self.arch)

    def _undefined(self, result: Any, allocation: Allocation) -> KernelFault | None:
        session, reported = self._another(), allocation.reported
        with contextlib.suppress(KernelFault):
            session.check_written(result)
        allocation.reported = reported  # The program has still to hear of it.
        self.unseen |= session.unseen
        return next((fault.with_traceback(None) for fault in session.record().findings), None)

    def _hand_over(self) -> None:
        """Findings reach the session around this one by themselves."""
        outer = self._outer
        for launch in self.launches:
            outer.launches.append(launch)
            outer.tell("launch", launch.kernel)
        for run in self.engine_runs:
            outer.ran(run.kernel, run.engine)
        for warning in self.warnings:
            outer.note(warning)
        outer.narrow(self._narrowings)
        outer.unseen, outer.computed = outer.unseen or self.unseen, outer.computed or self.computed
        outer.replayable |= self.replayable
        if self.launches or self.computed:
            precision.consume(outer, self._inputs)


def _allocation(value: Any) -> Allocation | None:
    return known(value) if isinstance(value, torch.Tensor) and on_device(value) else None


def _checksum(tensor: Any) -> int:
    return zlib.crc32(view_of(tensor).values().tobytes())
