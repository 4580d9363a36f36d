"""Giving a twin the random numbers that the compiled code drew."""

from __future__ import annotations

import collections
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from gpuemu_core.sdk.kernels import Unchecked
from gpuemu_torch.graphs.source import MADE_FROM, name_of, value_of
from gpuemu_torch.widening import ThreadMode

_SEEDS = ("inductor_seeds", "inductor_seed")
# What these kernels draw depends on their block sizes.
_UNFOLLOWED = re.compile(r"rand4x|rand_eager")
# They keep an element where a uniform number is below its chance. Plain dropout keeps one above the rate.
_BY_CHANCE = re.compile(r"dropout\dd|feature|alpha|bernoulli")
_MULTIPLIERS, _KEY_STEPS, _WORD = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 0xFFFFFFFF
_SCALE = np.float32(4.6566127342e-10)


@dataclass(frozen=True)
class Draw:
    """One tensor of random numbers. As text, it is the name under which a tap gets what tells them."""

    node: str
    number: int  # among that node's draws
    told_by: (
        str  # "cpu" or "cuda": that device's seeds. Or the "values" themselves, or the "mask" made of them.
    )
    seed: int = 0  # which of the seeds
    axes: tuple[int, ...] = ()  # how they were permuted

    def __str__(self) -> str:
        return "#".join(map(str, (self.node, self.number, self.told_by, self.seed, *self.axes)))

    @classmethod
    def parse(cls, text: str) -> Draw:
        node, number, told_by, seed, *axes = text.split("#")
        return cls(node, int(number), told_by, int(seed), tuple(map(int, axes)))


def found_in(
    made: Sequence[tuple[Node, str]], buffer_of: Callable[[Node], str | None], code: str
) -> Iterator[tuple[str, Draw]]:
    """From Inductor's nodes, each with the source's node that it was made from: the buffer that tells each draw."""
    counts = collections.Counter[str]()
    for node, origin in made:
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if name_of(node) in _SEEDS or not (is_seeded or name_of(node).startswith("inductor_rand")):
            continue
        counts[origin] += 1
        for told_by, holder, seed, axes in _ways_to_tell(node, is_followed=not _UNFOLLOWED.search(code)):
            if (buffer := buffer_of(holder)) is not None:
                yield buffer, Draw(origin, counts[origin] - 1, told_by, seed, axes)


def _ways_to_tell(node: Any, *, is_followed: bool) -> Iterator[tuple[str, Node, int, tuple[int, ...]]]:
    if name_of(node) == "native_dropout":
        masks = (user for user in node.users if user.target is operator.getitem and user.args[1] == 1)
        yield from (("mask", user, 0, ()) for user in masks)
        return
    if not isinstance(value_of(node), torch.Tensor):
        return
    axes, last = tuple[int, ...](), node
    while len(last.users) == 1 and _is_same_step(user := next(iter(last.users)), node):
        if name_of(user) == "permute" and not axes:
            axes = tuple(user.args[1])
        elif name_of(user) != "convert_element_type":
            break
        last = user
    device = value_of(node).device.type
    if name_of(node) == "inductor_random" and node.args[2] == "rand" and is_followed:
        seed = node.args[1]
        seeds, index = seed.args if name_of(seed) == "inductor_lookup_seed" else (seed, 0)
        if device in ("cpu", "cuda") and not node.kwargs.get("offset"):
            yield device, seeds, index, axes
            return
    yield "mask" if "bernoulli" in name_of(node) else "values", node, 0, axes
    compared = (user for user in last.users if name_of(user) in ("gt", "lt") and _is_same_step(user, node))
    yield from (("mask", user, 0, ()) for user in compared)


def _is_same_step(one: Node, other: Node) -> bool:
    return bool(one.meta.get("custom", {}).get(MADE_FROM) == other.meta["custom"][MADE_FROM])


def drops_unseen(node: Any) -> bool:
    """A GPU's fused attention draws its own numbers."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or "attention" not in schema.name:
        return False
    given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
    return bool(given.get("dropout_p"))


def redrawing(step: Any, draws: Sequence[Draw]) -> Callable[..., Any]:
    """One step of a twin, which then takes what tells its draws first. `step` is a function, or a method's name."""
    function = getattr(torch.Tensor, step) if isinstance(step, str) else step
    is_by_chance = bool(_BY_CHANCE.search(function.__name__))

    def redrawn(told: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        with _Redrawing(iter(zip(draws, told, strict=True)), is_by_chance):
            return function(*args, **kwargs)

    vars(redrawn).update(step=step, draws=draws)
    return redrawn


class _Redrawing(ThreadMode):
    def __init__(self, draws: Iterator[tuple[Draw, Any]], is_by_chance: bool) -> None:
        super().__init__()
        self._draws, self._is_by_chance = draws, is_by_chance

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "native_dropout" and args[2] is not False and 0 < args[1] < 1:
            kept = self._kept(args[0].shape, 1 - args[1])
            return args[0] * kept / (1 - args[1]), kept
        if name in ("bernoulli", "bernoulli_"):
            chance = args[1] if len(args) > 1 else 0.5 if name == "bernoulli_" else args[0]
            kept = self._kept(args[0].shape, chance)
            return args[0].copy_(kept) if name == "bernoulli_" else kept.to(args[0].dtype)
        if name in ("rand", "randn", "inductor_random", "rand_like", "randn_like"):
            like = args[0] if name.endswith("_like") else torch.empty(args[0])
            values, is_mask = self._next(like.shape)
            if is_mask:
                raise Unchecked("random")
            return values.to(kwargs.get("dtype") or like.dtype, copy=True)
        return func(*args, **kwargs)  # The guard refuses any other that draws.

    def _kept(self, shape: Sequence[int], chance: Any) -> Any:
        values, is_mask = self._next(shape)
        if is_mask:
            return values != 0
        if isinstance(chance, torch.Tensor):
            return values < chance
        return (
            values < float(np.float32(chance))
            if self._is_by_chance
            else values > float(np.float32(1 - chance))
        )

    def _next(self, shape: Sequence[int]) -> tuple[Any, bool]:
        draw, told = next(self._draws, (None, None))
        if draw is None or told is None:
            raise Unchecked("random")
        if draw.told_by in ("cpu", "cuda"):
            seed = int(told.flatten()[draw.seed])
            told = torch.from_numpy(_uniform(seed, math.prod(shape), draw.told_by))
        if told.numel() != math.prod(shape):
            raise Unchecked("random")
        axes = draw.axes if len(draw.axes) == len(shape) else range(len(shape))
        drawn = [size for _, size in sorted(zip(axes, shape, strict=True))]
        return told.reshape(drawn).permute(tuple(axes)), draw.told_by == "mask"


def _uniform(seed: int, count: int, device: str) -> np.ndarray:
    """Inductor's: the first word of Philox 4×32-10, with each element's position as the counter."""
    keys = [seed & _WORD, (seed >> 32) & _WORD if device == "cuda" else 0]
    words = [np.arange(count, dtype=np.uint64), *np.zeros((3, count), np.uint64)]
    for _ in range(10):
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = [
            second >> 32 ^ words[1] ^ keys[0],
            second & _WORD,
            first >> 32 ^ words[3] ^ keys[1],
            first & _WORD,
        ]
        keys = [(key + step) & _WORD for key, step in zip(keys, _KEY_STEPS, strict=True)]
    bits = np.where((words[0] >> 31 == 1) & (device == "cuda"), ~words[0], words[0]) & 0x7FFFFFFF
    return np.asarray(bits.astype(np.float32) * _SCALE)
