"""Generators for "cuda": they draw from a CPU engine, and show the seed and offset of a Philox one."""

from __future__ import annotations

import struct
from typing import Any

import torch

from gpuemu_device.recording import unsupported
from gpuemu_device.torch_cuda import waits
from gpuemu_device.torch_cuda.transfers import CUDA

Engine = torch._C.Generator
_STATE = struct.Struct("<QQ")  # the seed and the offset, which kernels that seed themselves unpack
_MAX_REMEMBERED = 1024
# Shared, since one generator may be given the state of another.
_remembered: dict[bytes, Any] = {}


class CudaGenerator(Engine):  # type: ignore[misc,valid-type]
    """A state is too short to hold the engine's, so it names one that is remembered here."""

    device = CUDA

    def __init__(self, engine: Any = None) -> None:
        self.engine = Engine() if engine is None else engine
        self._offset = 0
        self._engine_at_offset = self.engine.get_state()

    def __new__(cls, engine: Any = None) -> Any:
        return super().__new__(cls)

    def initial_seed(self) -> int:
        return int(self.engine.initial_seed())

    def manual_seed(self, seed: int) -> Any:
        if not waits.is_capturing():
            self.engine.manual_seed(seed)
            return self._set_offset(0)
        if seed != self.initial_seed():
            raise RuntimeError(
                "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is "
                "the same as the original seed."
            )
        return self

    def seed(self) -> int:
        return int(self.manual_seed(self.engine.seed()).initial_seed())

    def get_offset(self) -> int:
        waits.forbid_capture("Cannot call CUDAGeneratorImpl::get_offset")
        return self._get_offset()

    def set_offset(self, offset: int) -> Any:
        waits.forbid_capture("Cannot call CUDAGeneratorImpl::set_offset")
        return self._set_offset(offset)

    def graphsafe_get_state(self) -> CudaGenerator:
        return CudaGenerator(self.engine)._set_offset(self._get_offset())

    def graphsafe_set_state(self, other: CudaGenerator) -> Any:
        if self.engine is torch.default_generator and other.engine is not self.engine:
            raise unsupported("the default generator cannot take another's state by reference")
        self.engine = other.engine
        return self._set_offset(other._get_offset())

    def _get_offset(self) -> int:
        if not torch.equal(self.engine.get_state(), self._engine_at_offset):
            self._set_offset(self._offset + 4)  # something has been drawn
        return self._offset

    def _set_offset(self, offset: int) -> CudaGenerator:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset, self._engine_at_offset = offset, self.engine.get_state()
        return self

    def get_state(self) -> Any:
        state = _STATE.pack(self.initial_seed(), self._get_offset())
        _remembered.pop(state, None)
        _remembered[state] = self._engine_at_offset
        if len(_remembered) > _MAX_REMEMBERED:
            _remembered.pop(next(iter(_remembered)), None)
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: Any) -> Any:
        if new_state.numel() != _STATE.size:  # the engine's own, from torch.cuda.get_rng_state
            self.engine.set_state(new_state)
            return self
        state = bytes(new_state.tolist())
        seed, offset = _STATE.unpack(state)
        if state in _remembered:
            self.engine.set_state(_remembered[state])
        elif seed != self.initial_seed():
            self.engine.manual_seed(seed)
        return self._set_offset(offset)

    def clone_state(self) -> CudaGenerator:
        return _rebuilt(self.engine.get_state(), self._get_offset())

    def __reduce__(self) -> Any:
        return _rebuilt, (self.engine.get_state(), self._get_offset())


def _rebuilt(engine_state: Any, offset: int) -> CudaGenerator:
    return CudaGenerator(Engine().set_state(engine_state))._set_offset(offset)


DEFAULT_GENERATOR = CudaGenerator(torch.default_generator)
