"""Adding position embeddings in torch, to heads that come before or after the tokens."""

import torch


def kernel(x, table):
    heads_first = x.shape[2] == len(table)
    positions = table if heads_first else table.unsqueeze(1)
    return torch.add(x.float(), positions.float()).to(x.dtype)
