"""The attention kernels that only a CUDA build has, computed densely. Compiled graphs call them by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
Arguments = Mapping[str, Any]


def _wide(tensor: Any) -> Any:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _per_head(given: Arguments, name: str) -> Any:
    return _wide(given[name]).repeat_interleave(given["query"].shape[1] // given[name].shape[1], 1)


def _scale(given: Arguments) -> float:
    return float(1 / math.sqrt(given["query"].shape[-1]) if given.get("scale") is None else given["scale"])


def _scores(given: Arguments, is_flash: bool) -> Any:
    scores = _wide(given["query"]) @ _per_head(given, "key").mT * _scale(given)
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given.get("is_causal"):
        rows, columns = scores.shape[-2:]
        # Flash attention's diagonal ends in the last corner. The others' starts in the first.
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows if is_flash else 0)
        scores = scores.masked_fill(~seen, -math.inf)
    return scores


def _weights(scores: Any, sums: Any) -> Any:
    """A row that sees no key gives zeros."""
    return (scores - sums.masked_fill(sums == -math.inf, 0)[..., None]).exp()


def _kept(weights: Any, rate: float, seed: int) -> Any:
    if not rate:
        return 1.0
    draws = torch.rand(weights.shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))
    return (draws >= rate) / (1 - rate) if rate < 1 else 0.0


def _forward(given: Arguments, names: Sequence[str], results: Sequence[Any], is_flash: bool) -> None:
    returned, rate = dict(zip(names, results, strict=True)), given.get("dropout_p", 0.0)
    seed = int(torch.randint(1 << 62, ())) if rate else 0
    scores = _scores(given, is_flash)
    sums = scores.logsumexp(-1)
    weights = _weights(scores, sums)
    results[0].copy_((weights * _kept(weights, rate, seed)) @ _per_head(given, "value"))
    if results[1].numel():
        results[1].flatten(2)[..., : sums.shape[-1]] = sums
    returned["rng_state" if "rng_state" in returned else "philox_seed"].view(torch.int64).fill_(seed)


def _backward(given: Arguments, names: Sequence[str], results: Sequence[Any], is_flash: bool) -> None:
    """From the saved result and sums, as on a GPU, so that it shows if compiled code has overwritten them."""
    query, upstream = _wide(given["query"]), _wide(given.get("grad_out", given.get("grad_out_")))
    weights = _weights(_scores(given, is_flash), given["logsumexp"].flatten(2)[..., : query.shape[2]])
    kept = _kept(weights, given["dropout_p"], int(given["philox_seed"].view(torch.int64).flatten()[0]))
    along = (upstream * _wide(given["out"])).sum(-1, keepdim=True)
    of_scores = weights * (upstream @ _per_head(given, "value").mT * kept - along)
    results[0].copy_(of_scores @ _per_head(given, "key") * _scale(given))
    of_key, of_value = of_scores.mT @ query * _scale(given), (weights * kept).mT @ upstream
    for result, per_head in zip(results[1:3], (of_key, of_value), strict=True):
        result.copy_(per_head.unflatten(1, (result.shape[1], -1)).sum(2))
    if len(results) > 3 and results[3] is not None:
        results[3].copy_(of_scores.sum_to_size(results[3].shape))


def _substitute(operator: Any, fill: Callable[..., None]) -> Callable[..., Any]:
    """Its results get the sizes and strides that the compiler was promised."""
    schema = operator._schema

    def like(tensor: Any, device: str) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device).zero_()

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        if (
            "efficient" in schema.name
            and given["attn_bias"] is not None
            and given["attn_bias"].stride(-1) != 1
        ):
            raise RuntimeError("(*bias): last dimension must be contiguous")
        promised = operator(*tree_map_only(torch.Tensor, lambda each: like(each, "meta"), args), **kwargs)
        results = tree_map_only(torch.Tensor, lambda each: like(each, "cpu"), promised)
        if args[0].dtype is torch.float64 and fill is _forward:  # in a reference
            results = (results[0], results[1].double(), *results[2:])
        fill(given, [each.name for each in schema.returns], results, "flash" in schema.name)
        return results

    return run


FUSED_ATTENTION: dict[Any, Callable[..., Any]] = {
    (operator := getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default): _substitute(
        operator, fill
    )
    for kernel in ("flash", "efficient", "cudnn")
    for suffix, fill in (("", _forward), ("_backward", _backward))
}
