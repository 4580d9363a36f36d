import contextlib
import os
import subprocess
import sys
import textwrap

import numpy as np

import gpuemu


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def right_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def tailless_softmax(x):
    """Leaves a ragged tail out of the sum."""
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights[..., : max(x.shape[-1] // 8 * 8, 1)].sum(-1, keepdims=True)


def counts(name=None):
    assert gpuemu.flush(120)
    found = gpuemu.stats()
    if name is None:
        (name,) = found
    return found[name]


def outcome(name=None):
    """Passed, failed, inconclusive and skipped."""
    found = counts(name)
    return found.passed, found.failed, found.inconclusive, dict(found.skipped)


@contextlib.contextmanager
def tf32_allowed(is_allowed=True):
    import torch

    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def run_python(folder, *arguments, files=None, **variables):
    for name, text in (files or {}).items():
        (folder / name).write_text(textwrap.dedent(text))
    command = [sys.executable, *arguments]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
