"""A case: a small recipe that expands into a kernel's arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.base.rng import Rng, derive
from gpuemu_core.inputs import scalars as scalar_table
from gpuemu_core.inputs.adjustments import adjusted
from gpuemu_core.inputs.plans import FIRST_SEED, unpack
from gpuemu_core.inputs.shapes import draw_sizes
from gpuemu_core.model import layouts as layout_table
from gpuemu_core.model.domains import Between, Domain, Draw
from gpuemu_core.model.layouts import Layout
from gpuemu_core.model.op import Op
from gpuemu_core.model.seeds import HISTORIES, format_seed, parse_seed
from gpuemu_core.model.signature import LEADING, SCALAR_TYPES, Param, leading_names, leading_rank
from gpuemu_core.model.solver import solve
from gpuemu_core.model.values import FAMILIES
from gpuemu_core.ops import resolve_op
from gpuemu_core.store import failures

UPSTREAM = "<upstream>"  # The key in `layouts` for the gradients that flow into the outputs.

# The size of each named axis of a plain case, and its rows. The later ones are for a kernel that wants whole tiles.
PLAIN_SIZES = ((64, 2), (128, 2), (768, 256))
_MOST_PLAIN_ELEMENTS = 2**18


class Case:
    """One call of a kernel. Whatever is left out takes its simplest value.

    `values` and `layouts` are one name for all inputs, or a name per input. `inputs` fixes some outright.
    By an input's name, `spread` scales it to a root mean square, and `planted` scatters numbers over it.
    """

    def __init__(
        self,
        op: Op | str | Callable[..., Any],
        *,
        sizes: Mapping[str, int | Sequence[int]] | None = None,
        dtype: object = None,
        values: str | Mapping[str, str] = "gaussian",
        layouts: str | Mapping[str, str] = "contiguous",
        history: str = "single",
        config: int = 0,
        seed: int | str = 0,
        inputs: Mapping[str, Any] | None = None,
        spread: Mapping[str, float] | None = None,
        planted: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        self.op = resolve_op(op)
        self.dtype = dtypes.canonical(self.op.dtypes[0] if dtype is None else dtype)
        self.sizes = _complete_sizes(self.op, sizes or {})
        self.op.refuse_oversize(self.sizes)
        names = [param.name for param in self.op.arrays]
        self.values = _per_input("family of values", values, names, "gaussian", FAMILIES, self.op)
        self.layouts = _per_input("layout", layouts, names, "contiguous", layout_table.LAYOUTS, self.op)
        if history not in HISTORIES:
            raise unknown("history", history, HISTORIES)
        self.history, self.config, self.seed = history, int(config), parse_seed(seed)
        self.fixed = dict(inputs or {})
        self.spread = {name: float(value) for name, value in (spread or {}).items()}
        self.planted = {name: list(map(float, values)) for name, values in (planted or {}).items()}
        for name in {*self.fixed, *self.spread, *self.planted} - {param.name for param in self.op.inputs}:
            raise unknown("input", name, [param.name for param in self.op.inputs])
        # Exact layouts from a snapshot, which outlive any change to how named ones are arranged.
        self.placements: Mapping[str, Layout] = {}
        self._upstream: dict[tuple[int, tuple[int, ...], str], np.ndarray] = {}

    @classmethod
    def from_seed(cls, op: Op | str, seed: int | str) -> Case:
        """The case that a campaign ran under this seed. A steered one is read from its stored failure."""
        op, seed = resolve_op(op), parse_seed(seed)
        for record in failures.Store().listing(seed).records if seed < FIRST_SEED else ():
            if record.origin == "fuzz" and record.header.signature == op.signature:
                return cls.from_record(op, record)
        plan = unpack(seed)
        rank = plan.rank if any(param.leading for param in op.inputs) else 0
        rows = [axes[0] for param in op.arrays if len(axes := param.axes(rank)) > 1]
        at_least = {axis.text: 3 for axis in rows if axis.is_name} if plan.layout == "huge_stride" else {}
        sizes = draw_sizes(op, plan.shape_class, rank, Rng(seed, "sizes"), at_least)
        return cls(
            op,
            sizes=_with_rank(sizes),
            dtype=plan.dtype,
            values=_draw_families(op, plan.family, Rng(seed, "families")),
            layouts=_draw_layouts(op, plan.layout, sizes, Rng(seed, "layouts")),
            history=plan.history,
            config=plan.config,
            seed=seed,
        )

    @classmethod
    def from_record(cls, op: Op, record: failures.Record) -> Case:
        inputs = failures.with_prefix(failures.read_snapshot(record), failures.INPUT)
        if inputs.keys() - {param.name for param in op.arrays} - op.state:
            raise UsageError(
                f"{record.path} holds inputs of {record.header.signature}, not of {op.signature}"
            )
        # JSON holds an infinite float as text.
        floats = {param.name for param in op.inputs if param.scalar_type == "float"}
        scalars = {
            name: float(value) if name in floats and isinstance(value, str) else value
            for name, value in record.case.scalars.items()
        }
        case = cls(op, **record.recipe, inputs={**scalars, **inputs})
        case.placements = record.placements
        return case

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {param.name: param.shape(self.sizes) for param in self.op.arrays}

    @functools.cached_property
    def inputs(self) -> dict[str, Any]:
        """Every argument by name: numpy arrays in their own dtypes, and Python scalars."""
        params = {param.name: param for param in self.op.inputs}
        made: dict[str, Any] = {}

        def make(name: str) -> None:
            if name not in made:
                for earlier in _domain(self.op, name).needs:
                    make(earlier)
                try:
                    made[name] = self._make(params[name], made)
                except UsageError as error:
                    raise UsageError(f"input {name!r} of {self.op.name}: {error}") from error

        for name in params:
            make(name)
        return {name: made[name] for name in params}

    @property
    def free_scalars(self) -> dict[str, Any]:
        """Those that follow from no size and no other input. No array is made for this."""
        op = self.op
        params = [p for p in op.arguments if not (p.is_array or op.is_size(p) or p.name in op.omitted)]
        domains = {param.name: _domain(op, param.name) for param in params}
        return {
            p.name: self._make(p, {})
            for p in params
            if not (domains[p.name].needs or domains[p.name].dimensions)
        }

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        if name in self.placements and self.placements[name].shape == shape:
            return self.placements[name]
        variant = Rng(self.seed, "variant", name).below(1 << 16)
        return layout_table.arrange(self.layouts.get(name, "contiguous"), shape, variant)

    def upstream(self, position: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """The gradient that flows into an output."""
        if (key := (position, shape, dtype)) not in self._upstream:
            values = dtypes.round_to(Rng(self.seed, UPSTREAM, position).gaussian(shape), dtype)
            self._upstream[key] = layout_table.conform(values, self.layout(UPSTREAM, shape))
        return self._upstream[key]

    def recipe(self) -> dict[str, Any]:
        """JSON data from which `Case(op, **recipe)` makes this case again, apart from fixed inputs."""
        return {
            "sizes": _with_rank(self.sizes),
            "dtype": self.dtype,
            "values": dict(self.values),
            "layouts": dict(self.layouts),
            "history": self.history,
            "config": self.config,
            "seed": format_seed(self.seed),
            **{name: given for name, given in (("spread", self.spread), ("planted", self.planted)) if given},
        }

    def changed(self, op: Op | None = None, **changes: Any) -> Case:
        twin = Case(op or self.op, **{"inputs": self.fixed, **self.recipe(), **changes})
        twin.placements = self.placements
        return twin

    def earlier_call(self, number: int, *, same_scalars: bool = False) -> Case:
        """The same shapes, layouts and weights, with other values."""
        # A scalar that follows from other inputs, such as the longest sequence, must follow the new ones.
        free = [p.name for p in self.op.inputs if not p.is_array and not _domain(self.op, p.name).needs]
        twin = self.changed(
            values="gaussian",
            spread=None,
            planted=None,
            history="single",
            seed=derive(self.seed, "earlier", number),
            inputs={name: self.inputs[name] for name in (*free * same_scalars, *self.op.state)},
        )
        twin.placements = {name: self.layout(name, shape) for name, shape in self.shapes.items()}
        return twin

    def frozen(self, differentiable: Sequence[str]) -> str | None:
        """The input that requires no gradient, as a frozen weight does. A single call has none."""
        if len(differentiable) < 2 or self.history not in ("repeated", "cold"):
            return None
        return Rng(self.seed, "frozen").choice(differentiable)

    def __repr__(self) -> str:
        rank = leading_rank(self.sizes)
        sizes: dict[str, object] = (
            {LEADING: [self.sizes[name] for name in leading_names(rank)]} if rank else {}
        )
        sizes |= {name: size for name, size in self.sizes.items() if not name.startswith(LEADING)}
        if not rank and any(param.leading for param in self.op.inputs):
            sizes[LEADING] = []
        values = {name: family for name, family in self.values.items() if family != "gaussian"}
        layouts = {name: layout for name, layout in self.layouts.items() if layout != "contiguous"}
        parts = [repr(self.op) if self.op.builtin else "op", f"sizes={sizes}", f"dtype={self.dtype!r}"]
        optional = {"values": values, "layouts": layouts, "config": self.config}
        optional |= {"spread": self.spread, "planted": self.planted}
        parts += [f"{name}={value!r}" for name, value in optional.items() if value]
        parts += [f"history={self.history!r}"] * (self.history != "single")
        parts += [f"seed={self.seed:#x}"] * bool(self.seed)
        return f"gpuemu.Case({', '.join(parts)})"

    def _make(self, param: Param, made: Mapping[str, Any]) -> Any:
        op, name = self.op, param.name
        if name in op.omitted:
            return param.default
        rng = Rng(self.seed, "input", name)
        if not param.is_array:
            return self.fixed[name] if name in self.fixed else self._scalar(param, rng, made)
        shape, dtype = param.shape(self.sizes), param.dtype(self.dtype)
        if name in op.out:
            return layout_table.poison(shape, dtypes.to_numpy(dtype))
        if name in self.fixed:
            values = self.fixed[name]
            if values is None or (isinstance(values, np.ndarray) and values.dtype.name in dtypes.DEFAULTS):
                return values
        else:
            domain = _domain(op, name)
            draw = Draw(shape, dtype, self.values.get(name, "gaussian"), rng, self.sizes, made)
            values = domain.draw(draw)
            if name in self.spread or name in self.planted:
                values = adjusted(values, domain, draw, self.spread.get(name), self.planted.get(name, ()))
        values = np.asarray(values)
        if values.shape != shape:
            raise UsageError(f"it has shape {list(values.shape)}, but the sizes give {list(shape)}")
        if dtypes.name_of(values.dtype) != dtype:
            values = dtypes.round_to(values.astype(np.float64) if dtypes.is_float(dtype) else values, dtype)
        return layout_table.conform(values, self.layout(name, shape))

    def _scalar(self, param: Param, rng: Rng, made: Mapping[str, Any]) -> Any:
        if param.name in self.sizes:
            return self.sizes[param.name]
        domain = self.op.domains.get(param.name)
        if param.optional and (domain is None or param.name in self.op.pinned or rng.chance(0.4)):
            return param.default
        kind = str(param.scalar_type)
        domain = domain or scalar_table.DEFAULTS[kind]
        if isinstance(domain, Between) and kind == "float" and math.isfinite(domain.high - domain.low):
            return rng.between(domain.low, domain.high)
        dtype = {"float": "float64", "int": "int64"}.get(kind, kind)
        value = domain.draw(Draw((), dtype, "gaussian", rng, self.sizes, made))
        return None if value is None else SCALAR_TYPES[kind](value)


def plain_case(op: Op, size: int = 64, dtype: str | None = None, rows: int = 2) -> Case:
    """A small, contiguous case with every named axis near `size`, and `rows` along the last leading one."""
    allowed = op.allowed_sizes(0)
    sizes = solve(allowed, op.requirements, dict.fromkeys(allowed, size)) or op.smallest
    if op.elements(sizes) > _MOST_PLAIN_ELEMENTS:
        sizes = op.smallest
    leading = [2] * (op.ranks[0] - 1) + [rows if op.elements(sizes) * rows <= 4 * _MOST_PLAIN_ELEMENTS else 2]
    return Case(op, sizes={**sizes, LEADING: leading[: op.ranks[0]]}, dtype=dtype)


def _domain(op: Op, name: str) -> Domain:
    return op.domains.get(name, Between())


def can_broadcast(op: Op, name: str) -> bool:
    """Not what the kernel writes, nor values whose positions matter."""
    needed = any(name in domain.needs for domain in op.domains.values())
    return name not in op.written and not needed and _domain(op, name).elementwise


def _with_rank(sizes: Mapping[str, int]) -> dict[str, Any]:
    """Sizes that say so when `...` stands for no axis, which silence would leave to the op."""
    return dict(sizes) if leading_rank(sizes) else {**sizes, LEADING: []}


def _complete_sizes(op: Op, given: Mapping[str, int | Sequence[int]]) -> dict[str, int]:
    sizes: dict[str, Any] = {name: size for name, size in given.items() if name != LEADING}
    leading = given.get(LEADING)
    if leading is not None:
        listed = [leading] if isinstance(leading, int) else list(leading)
        sizes |= dict(zip(leading_names(len(listed)), listed, strict=True))
    rank = leading_rank(sizes) if leading is not None or leading_rank(sizes) else op.ranks[0]
    allowed = op.allowed_sizes(rank)
    for name, size in sizes.items():
        if name not in allowed:
            raise unknown("dimension", name, allowed)
        if not isinstance(size, int | np.integer) or size < 0:
            raise UsageError(f"size {name} must be a whole number that is not negative, not {size!r}")
    if sizes.keys() != allowed.keys():
        allowed |= {name: np.array([size]) for name, size in sizes.items()}
        solved = solve(allowed, op.requirements, {**sizes, **{n: 1 for n in allowed if n not in sizes}})
        if solved is None:
            rules = ", ".join(rule.text for rule in op.requirements)
            raise UsageError(f"the sizes {dict(given)} cannot meet the constraints of {op.name}: {rules}")
        sizes = solved
    return {name: int(sizes[name]) for name in allowed}


def _per_input(
    what: str, given: str | Mapping[str, str], names: list[str], default: str, valid: Any, op: Op
) -> dict[str, str]:
    chosen = (
        dict.fromkeys(names, given) if isinstance(given, str) else {**dict.fromkeys(names, default), **given}
    )
    for name, choice in chosen.items():
        if choice not in valid:
            raise unknown(what, choice, valid)
        if name != UPSTREAM and name not in (param.name for param in op.inputs):
            raise unknown("input", name, names)
        if choice == "broadcast" and name != UPSTREAM and not can_broadcast(op, name):
            chosen[name] = default
    return {name: choice for name, choice in chosen.items() if name not in op.omitted}


def _draw_families(op: Op, family: str, rng: Rng) -> dict[str, str]:
    """Mostly the first input gets the family. A second extreme input would often hide the first."""
    names = [p.name for p in op.arguments if p.is_array and p.name not in op.out]
    if family == "uniform" or not names:
        return dict.fromkeys(names, family)
    required = [p.name for p in op.inputs if p.name in names and not p.optional] or names
    lead = required[0] if rng.chance(0.7) else rng.choice(required)
    share = 0.0 if family == "nan_injected" else 0.5
    return {name: family if rng.chance(share) or name == lead else "gaussian" for name in names}


def _draw_layouts(op: Op, layout: str, sizes: Mapping[str, int], rng: Rng) -> dict[str, str]:
    shapes = {param.name: param.shape(sizes) for param in op.arguments if param.is_array}

    def fits(name: str, choice: str) -> bool:
        return layout_table.suits(choice, shapes[name]) and (choice != "broadcast" or can_broadcast(op, name))

    if layout == "assorted":
        common = layout_table.EVERYDAY
        chosen = {name: rng.choice([choice for choice in common if fits(name, choice)]) for name in shapes}
        return {**chosen, UPSTREAM: rng.choice(common)}
    able = [name for name in shapes if fits(name, layout)]
    # One input alone shows a kernel that takes one tensor's strides for another's; all show the rest.
    some = able if rng.chance(0.5) else rng.shuffled(able)[:1]
    upstream = "contiguous" if layout == "huge_stride" else layout
    if layout == "contiguous" and set(layout_table.EVERYDAY) <= set(op.layouts):
        # A kernel that insists on contiguous inputs still gets whatever gradient autograd hands it.
        upstream = rng.choice(("contiguous",) * 3 + ("broadcast", "transposed", "padded", "sliced"))
    return {**dict.fromkeys(some, layout), UPSTREAM: upstream}
