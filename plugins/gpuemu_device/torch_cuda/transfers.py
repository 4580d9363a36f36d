"""Which device a tensor or an argument means, and moving a tensor between the two."""

from __future__ import annotations

from typing import Any

import torch

from gpuemu_device.recording import emulating
from gpuemu_device.torch_cuda.storage import (
    known,
    on_device,
    pin_in_place,
    unobserved,
)
from gpuemu_device.torch_cuda.tracking import Sending

CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")


def is_cuda(device: Any) -> bool:
    """Whether a device argument means the emulated GPU, which is the only one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            return False
        device = device.index or 0
    if not isinstance(device, int):
        return False
    if device != 0:
        raise RuntimeError(f"CUDA error: invalid device ordinal {device}; one GPU is emulated")
    return True


def is_on_device(tensor: Any) -> bool:
    with unobserved():
        return on_device(tensor)


def transfer(tensor: Any, device: Any, **options: Any) -> Any:
    """`tensor.to(device, **options)`: a copy whenever the device changes, forward and backward."""
    source, target = is_on_device(tensor), is_cuda(device)
    real = CPU if target else device
    if source == target:
        with Sending(target, target):
            return tensor.to(real, **options)
    with Sending(target, target):
        moved = tensor.to(real, **{**options, "copy": True})
    if moved.grad_fn is not None:
        back = CUDA if source else CPU
        moved.grad_fn.register_hook(lambda grads, _: tuple(_transfer_gradient(each, back) for each in grads))
    return moved


def _transfer_gradient(gradient: Any, device: Any) -> Any:
    with unobserved():
        return gradient if gradient is None or not emulating() else transfer(gradient, device)


def device_of(tensor: Any) -> Any:
    return CUDA if is_on_device(tensor) else tensor.device


def pin(tensor: Any) -> Any:
    if is_on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if is_pinned(tensor):
        return tensor
    pinned = tensor.clone()
    with unobserved():
        pin_in_place(pinned)
    return pinned


def is_pinned(tensor: Any) -> bool:
    with unobserved():
        allocation = known(tensor)
    return allocation is not None and allocation.pinned
