"""One case as a program in another language is told about it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import Undefined
from gpuemu_core.base.settings import Count
from gpuemu_core.exchange.external_op import ExternalOp
from gpuemu_core.inputs.case import Case
from gpuemu_core.model.binding import bind_sizes, case_dtypes
from gpuemu_core.model.op import Op
from gpuemu_core.model.seeds import format_seed, parse_seed
from gpuemu_core.model.signature import LEADING, Param, leading_rank
from gpuemu_core.model.verdict import jsonable
from gpuemu_core.oracle.references import forward_problem
from gpuemu_core.run.dealing import campaign_seed

FORMAT = 1
DtypeName = Annotated[str, dtypes.canonical]


@dataclass(frozen=True)
class Slot:
    shape: tuple[Count, ...] | None  # None where only the result fixes it
    dtype: DtypeName


@dataclass(frozen=True)
class Task:
    seed: Annotated[int, parse_seed]
    dtype: DtypeName
    sizes: Mapping[str, Count]
    scalars: Mapping[str, Any]
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]
    checksum: str  # of the inputs
    values: Mapping[str, str] = field(default_factory=dict)  # each input's family of values

    def to_json(self) -> dict[str, Any]:
        return dict(jsonable({**asdict(self), "seed": format_seed(self.seed)}))

    def facts(self, op: Op) -> dict[str, str]:
        """Everything as flat text, which a program can read without a JSON parser."""
        slots = {**self.inputs, **self.outputs}
        return {
            "format": str(FORMAT),
            "op": op.spelling,
            "seed": format_seed(self.seed),
            "dtype": self.dtype,
            "inputs": ",".join(self.inputs),
            "outputs": ",".join(self.outputs),
            **{
                f"size.{name}": str(size) for name, size in self.sizes.items() if not name.startswith(LEADING)
            },
            **{f"scalar.{name}": _plain(value) for name, value in self.scalars.items()},
            **{f"dtype.{name}": slot.dtype for name, slot in slots.items()},
            **{
                f"shape.{name}": ",".join(map(str, slot.shape))
                for name, slot in slots.items()
                if slot.shape is not None
            },
        }


def seeds_of(external: ExternalOp) -> list[int]:
    options = external.options
    return [
        campaign_seed(external.op, external.adapter, options.seed, index, options.strategy)
        for index in range(options.iterations)
    ]


def case_of(external: ExternalOp, seed: int) -> Case:
    return as_files(Case.from_seed(external.op, seed))


def as_files(case: Case) -> Case:
    """A file holds dense arrays for one call, whatever else the seed says."""
    return case.changed(layouts="contiguous", history="single", config=0)


def task_of(external: ExternalOp, case: Case) -> Task:
    families = {name: family for name, family in case.values.items() if name not in external.op.out}
    return describe(external, case.inputs, case.seed, families, case.dtype)


def describe(
    external: ExternalOp,
    inputs: Mapping[str, Any],
    seed: int | None = None,
    families: Mapping[str, str] | None = None,
    dtype: str | None = None,
) -> Task:
    """Inputs that no seed gave get one from their content, by which their failure is then known."""
    op, arrays = external.op, arrays_of(inputs)
    sizes, digest = bind_sizes(op, inputs), checksum(inputs)
    dtype = dtype or next(iter(case_dtypes(op, inputs)), op.dtypes[0])
    shapes = [_declared_shape(param, sizes) for param in op.outputs]
    if op.reference and (op.builtin or None in shapes):
        # A convention, such as the axis of a sum, can change the shape.
        with contextlib.suppress(Undefined):
            shapes = [result.shape for result in forward_problem(op, inputs, external.adapter).results]
    return Task(
        seed=int(digest[:15], 16) if seed is None else seed,
        dtype=dtype,
        sizes=sizes,
        scalars={param.name: inputs[param.name] for param in op.inputs if not param.is_array},
        inputs={name: Slot(values.shape, values.dtype.name) for name, values in arrays.items()},
        outputs={p.name: Slot(shape, p.dtype(dtype)) for p, shape in zip(op.outputs, shapes, strict=False)},
        checksum=digest,
        values=families or {},
    )


def arrays_of(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}


def checksum(inputs: Mapping[str, Any]) -> str:
    """Of arrays and scalars. A scalar counts the same after a trip through JSON."""
    digest = hashlib.sha256()
    for name, value in sorted(inputs.items()):
        if isinstance(value, np.ndarray):
            digest.update(f"{name} {value.dtype.name} {value.shape}\n".encode() + value.tobytes())
        elif value is not None:
            digest.update(f"{name} {str(value).removesuffix('.0')}\n".encode(errors="replace"))
    return digest.hexdigest()


def _declared_shape(param: Param, sizes: Mapping[str, int]) -> tuple[int, ...] | None:
    known = all(axis.names <= sizes.keys() for axis in param.axes(leading_rank(sizes)))
    return param.shape(sizes) if known else None


def _plain(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else " ".join(str(value).splitlines())
