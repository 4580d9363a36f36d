"""A logsumexp over a vocabulary in torch, in chunks so that the float32 copy stays small."""

import itertools

import torch

CHUNK, SHORTEST = 1000, 50


def _edges(width):
    if width <= CHUNK:
        return [0, width]
    whole, rest = divmod(width, CHUNK)
    edges = [CHUNK * index for index in range(whole + 1)]
    if rest < SHORTEST:  # not worth a launch of its own
        edges[-1] = width
    elif rest > SHORTEST:
        edges.append(width)
    return edges


def kernel(x):
    parts = [
        x[..., start:end].float().logsumexp(-1) for start, end in itertools.pairwise(_edges(x.shape[-1]))
    ]
    return torch.stack(parts, -1).logsumexp(-1).to(x.dtype)
