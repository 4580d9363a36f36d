"""A case as a test file that needs no store."""

from __future__ import annotations

import pprint
import re
import textwrap
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.cases import Header
from gpuemu_core.model.options import Options
from gpuemu_core.model.seeds import format_seed

# Larger inputs are made again from the recipe.
MAX_LITERAL_ELEMENTS = 2048
_CARRIED_OPTIONS = ("grad", "arch", "engine", "atol", "rtol", "precision", "calibration", "framework")

_TEMPLATE = '''\
"""The smallest failing case that `gpuemu minimize {seed}` found. Run it with pytest or python."""

{imports}import gpuemu


def test_{name}():
    kernel = gpuemu.load({target!r})
    case = gpuemu.Case(
{arguments}
    )
    gpuemu.assert_valid(kernel, case{options})


if __name__ == "__main__":
    test_{name}()
'''


def render_test(header: Header, case: Case, failure_seed: int) -> str:
    """Every piece of a user's text goes through repr, so it stays text."""
    recipe = case.recipe()
    if not any(param.leading for param in case.op.inputs):
        recipe["sizes"] = dict(case.sizes)
    recipe["layouts"] = {name: layout for name, layout in recipe["layouts"].items() if layout != "contiguous"}
    arrays = {name: case.inputs[name] for name in case.shapes if name not in case.op.out}
    # A module's state is drawn again from the seed.
    inputs: dict[str, Any] = {n: x for n, x in case.fixed.items() if n not in (*case.shapes, *case.op.state)}
    if sum(values.size for values in arrays.values()) <= MAX_LITERAL_ELEMENTS and all(
        v.size for v in arrays.values()
    ):
        inputs |= {name: literal(values) for name, values in arrays.items()}
        recipe = {name: each for name, each in recipe.items() if name not in ("values", "spread", "planted")}
    defaults = {"history": "single", "config": 0, "layouts": {}, "inputs": {}}
    keywords = {
        name: value for name, value in {**recipe, "inputs": inputs}.items() if defaults.get(name) != value
    }
    lines = [f"{_op_source(header, case)},"]
    for name, value in keywords.items():
        text = pprint.pformat(value, width=96 - len(name), compact=True, sort_dicts=False)
        lines.append(f"{name}={text.replace(chr(10), chr(10) + ' ' * (len(name) + 1))},")
    arguments = textwrap.indent("\n".join(lines), " " * 8)
    usual = vars(Options())
    options = {
        name: header.options[name]
        for name in _CARRIED_OPTIONS
        if header.options.get(name, usual[name]) != usual[name]
    }
    options |= {"device": "cpu"} if header.device == "cpu" and header.framework == "torch" else {}
    special = [name for name in ("inf", "nan") if re.search(rf"\b{name}\b", arguments)]
    return _TEMPLATE.format(
        seed=format_seed(failure_seed),
        imports=f"from math import {', '.join(special)}\n\n" * bool(special),
        name=identifier(header.kernel),
        target=header.target,
        arguments=arguments,
        options="".join(f", {name}={value!r}" for name, value in options.items()),
    )


def identifier(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")[:60] or "kernel"


def _op_source(header: Header, case: Case) -> str:
    if header.op_target is None and not case.op.builtin:
        return "kernel"
    spelling = header.op_target or case.op.spelling
    if ":" in spelling.partition("(")[0]:
        return f"gpuemu.load({spelling!r})"
    return repr(spelling)


def literal(values: np.ndarray) -> Any:
    """Nested lists with the fewest digits that round back to the same values."""
    wide = dtypes.widen(values)
    if dtypes.is_float(values.dtype):
        for digits in range(3, 18):
            short = np.array([float(f"{value:.{digits}g}") for value in wide.flat]).reshape(wide.shape)
            if np.array_equal(dtypes.widen(dtypes.round_to(short, values.dtype.name)), wide, equal_nan=True):
                return short.tolist()
    return wide.tolist()
