"""A problem in KernelBench's form. Its input would take 4 GB."""

import torch

rows, features = 262144, 4096


class Model(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = torch.nn.LayerNorm(features)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(rows, features)]


def get_init_inputs():
    return [features]
