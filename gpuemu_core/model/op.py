"""An op: what a kernel takes, what it returns, and what is right."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from immutabledict import immutabledict

from gpuemu_core.base import dtypes as dtype_table
from gpuemu_core.base.errors import UsageError, unknown
from gpuemu_core.model.domains import Between, Domain, as_domain
from gpuemu_core.model.expressions import Expression, parse_expression
from gpuemu_core.model.layouts import canonical_layouts
from gpuemu_core.model.parameters import has_fewer, parameters_of
from gpuemu_core.model.signature import (
    LEADING,
    Param,
    Scalar,
    Signature,
    is_of_type,
    leading_names,
    parse_signature,
)
from gpuemu_core.model.solver import smallest_solution

MAX_DEFAULT_SIZE = 2**16 + 1
MAX_RANK = 3
MAX_ELEMENTS = 2**27
_MAX_LISTED_SIZES = 2**17
_ANY_SIZE = np.arange(1, MAX_DEFAULT_SIZE + 1)

Invariant = Callable[[tuple[Any, ...], Any], object]
PerDtype = float | Mapping[str, float] | None


@dataclass(frozen=True)
class Builtin:
    """What only our own ops have."""

    summary: str
    # Takes a tuple of upstream gradients, one per differentiable output, then the reference's arguments.
    # Returns a mapping from input name to gradient.
    vjp: Callable[..., Mapping[str, np.ndarray]] | None = None
    # Other names that kernels give to a convention.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Conventions that other libraries follow. A failure names the one under which it would pass.
    alternatives: tuple[Mapping[str, Scalar], ...] = ()
    # The ranks of `...` to try if a kernel refuses the usual one.
    fallback_ranks: tuple[int, ...] = ()
    is_smooth: bool = False  # It has no tie, jump or corner, so the oracle need not search for one.


class Lineage:
    """Shared by an op and all that are made from it, so that caches can key on it."""


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Op:
    """The schema of an operation and its reference. docs/ops.md describes every argument."""

    signature: str
    inputs: tuple[Param, ...]
    outputs: tuple[Param, ...]
    reference: Callable[..., Any] | None
    name: str
    reference_framework: str | None
    invariants: Mapping[str, Invariant]
    canonicalize: Callable[[tuple[Any, ...], Any], Any] | None
    may_alias: bool
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    precision: str | None
    atol: Mapping[str, float]
    rtol: Mapping[str, float]
    written: frozenset[str]  # inputs that are outputs too
    out: frozenset[str]  # those of them that the kernel only writes
    no_grad: frozenset[str]
    constraints: tuple[Expression, ...]
    cost: Expression | None
    dims: Mapping[str, int | Iterable[int]]
    ranks: tuple[int, ...]  # how many axes `...` may stand for
    sizes: Mapping[str, np.ndarray]  # that each named dimension may have
    requirements: tuple[Expression, ...]  # the constraints, and that no computed axis is empty
    smallest: Mapping[str, int]
    domains: Mapping[str, Domain]
    keywords: Mapping[str, str]  # inputs that the kernel takes by name, and its names for them
    notes: tuple[str, ...]  # warnings that every verdict carries
    overrides: Mapping[str, Scalar]  # conventions that the user chose
    scales: Mapping[str, tuple[float, float]]  # calibrated, per dtype: the budget's, and the replay's
    dtypes_are_given: bool  # by the user, who then expects each of them to be judged
    lineage: Lineage
    builtin: Builtin | None = None
    pinned: frozenset[str] = frozenset()  # scalars held at their defaults
    omitted: frozenset[str] = frozenset()  # optional inputs that the kernel does not take
    # Inputs that are a module's weights, buffers and mode. Both sides take them by name, and in one layout.
    state: frozenset[str] = frozenset()
    updated: int = 0  # how many of the last outputs are buffers, as the call leaves them

    def __init__(
        self,
        signature: str | Signature,
        reference: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        reference_framework: str | None = None,
        dims: Mapping[str, int | Iterable[int]] | None = None,
        dtypes: Iterable[object] | None = None,
        domains: Mapping[str, object] | None = None,
        constraints: Iterable[str] = (),
        cost: str | None = None,
        layouts: Iterable[str] | None = None,
        out: Iterable[str] = (),
        may_alias: bool = False,
        no_grad: Iterable[str] = (),
        precision: object = None,
        atol: PerDtype = None,
        rtol: PerDtype = None,
        invariants: Mapping[str, Invariant] | Iterable[Invariant] = (),
        canonicalize: Callable[[tuple[Any, ...], Any], Any] | None = None,
    ) -> None:
        parsed = signature if isinstance(signature, Signature) else parse_signature(signature)
        named = _named_invariants(invariants)
        if not (callable(reference) or (reference is None and named)):
            raise UsageError("an Op needs reference=, a function that computes the right answer")
        if isinstance(reference, type) and hasattr(reference, "forward"):
            raise UsageError(f"reference= is the class {reference.__name__}; give an instance, or a function")
        inputs, outputs = [param.name for param in parsed.inputs], [param.name for param in parsed.outputs]
        written = frozenset(inputs) & frozenset(outputs)
        self._set(
            signature=parsed.text,
            inputs=parsed.inputs,
            outputs=parsed.outputs,
            reference=reference,
            name=name or str(getattr(reference, "__name__", "op")).replace("<lambda>", "op"),
            reference_framework=reference_framework,
            invariants=named,
            canonicalize=canonicalize,
            may_alias=may_alias,
            dtypes=canonical_dtypes(dtype_table.DEFAULTS if dtypes is None else dtypes),
            layouts=canonical_layouts(layouts),
            precision=None if precision is None else dtype_table.canonical_precision(precision),
            atol=per_dtype("atol", atol),
            rtol=per_dtype("rtol", rtol),
            written=written,
            out=_known("in-place output", out, written) | (written & {"out"}),
            no_grad=_known("argument", no_grad, inputs + outputs),
            constraints=tuple(map(parse_expression, _listed(constraints))),
            cost=None if cost is None else parse_expression(cost),
            keywords={p.name: p.name for p in parsed.inputs if p.keyword_only},
            dtypes_are_given=dtypes is not None,
            lineage=Lineage(),
            overrides={},
            scales={},
        )
        self._set(**self._read_dims(dict(dims or {})))
        flags = {p.name: [False, True] for p in self.inputs if p.optional and p.scalar_type == "bool"}
        self._set(
            domains=self._read_domains({**flags, **(domains or {})}),
            out=self.out | self._unread_outputs(),
            notes=_mistaken_bounds(dims or {}) + _mistaken_choices(self.inputs, domains or {}),
        )

    def __repr__(self) -> str:
        return repr(self.spelling) if self.builtin else f"Op({self.signature!r}, name={self.name!r})"

    @property
    def spelling(self) -> str:
        """The name with the user's conventions, as `--op` takes it."""
        chosen = ", ".join(f"{name}={value!r}" for name, value in self.overrides.items())
        return f"{self.name}({chosen})" if chosen else self.name

    @property
    def arrays(self) -> list[Param]:
        return [param for param in self.arguments if param.is_array and param.name not in self.omitted]

    @property
    def arguments(self) -> list[Param]:
        return [param for param in self.inputs if param.name not in self.state]

    def changed(self, **values: Any) -> Op:
        twin = object.__new__(Op)
        vars(twin).update(vars(self))
        twin._set(**values)
        return twin

    def _set(self, **values: Any) -> None:
        """Only for an op that nobody else has seen yet."""
        for name, value in values.items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"an Op has no {name}")
            vars(self)[name] = immutabledict(value) if isinstance(value, dict) else value

    def with_conventions(self, conventions: Mapping[str, Scalar]) -> Op:
        """The same op with some optional scalars fixed."""
        params = {param.name: param for param in self.inputs}
        choices = [param for param in self.inputs if param.optional and not param.is_array]
        spellings = {name: param.name for param in choices for name in self.names_for(param)}
        chosen = {}
        for given, value in conventions.items():
            if given not in spellings:
                raise unknown(f"convention of {self.name}", given, spellings)
            param = params[spellings[given]]
            if value is None and param.scalar_type == "str" and param.default is not None:
                value = "none"
            if not (is_of_type(value, param.scalar_type) or value is param.default):
                raise UsageError(f"{given} of {self.name} must be of type {param.scalar_type}, not {value!r}")
            chosen[param.name] = value
            params[param.name] = replace(param, default=value)
        return self.changed(
            inputs=tuple(params.values()),
            pinned=self.pinned | frozenset(chosen),
            overrides={**self.overrides, **chosen},
        )

    def narrowed(self, dims: Mapping[str, int | Iterable[int]], constraints: Iterable[str] = ()) -> Op:
        """The same op with other sizes for some dimensions, and more constraints."""
        twin = self.changed(constraints=(*self.constraints, *map(parse_expression, constraints)))
        ranks = {LEADING: self.ranks} if any(param.leading for param in self.inputs) else {}
        return twin.changed(**twin._read_dims({**self.dims, **ranks, **dims}))

    def names_for(self, param: Param) -> tuple[str, ...]:
        """Its own, and the others that kernels give it."""
        return param.name, *(self.builtin.aliases.get(param.name, ()) if self.builtin else ())

    def is_size(self, param: Param) -> bool:
        return not param.is_array and param.name in self.smallest

    def allowed_sizes(self, rank: int) -> dict[str, np.ndarray]:
        return {**dict.fromkeys(leading_names(rank), _ANY_SIZE), **self.sizes}

    def elements(self, sizes: Mapping[str, int]) -> int:
        """How many numbers the inputs and outputs hold. A size that only the result fixes counts as 1."""
        known = {**{name: 1 for p in self.outputs for axis in p.dims or () for name in axis.names}, **sizes}
        return sum(math.prod(param.shape(known)) for param in (*self.arrays, *self.outputs))

    def refuse_oversize(self, sizes: Mapping[str, int]) -> None:
        if (count := self.elements(sizes)) > MAX_ELEMENTS:
            shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise UsageError(
                f"a case of {self.name} with {shown} has {count:,} elements; the limit is {MAX_ELEMENTS:,}"
            )

    def _read_dims(self, dims: dict[str, int | Iterable[int]]) -> dict[str, Any]:
        axes = [axis for param in self.inputs for axis in param.dims or ()]
        names = dict.fromkeys(name for axis in axes for name in sorted(axis.names))
        mentioned = {*dims, *(name for p in self.outputs for axis in p.dims or () for name in axis.names)}
        mentioned.update(name for constraint in self.constraints for name in constraint.names)
        # An int argument that is used like a dimension is one: the K of a top-k.
        names |= {p.name: None for p in self.inputs if p.scalar_type == "int" and p.name in mentioned}
        has_leading = any(param.leading for param in self.inputs)
        for name in dims:
            if name not in names and not (name == LEADING and has_leading):
                raise unknown("dimension", name, names)
        for expression in (*self.constraints, *([self.cost] if self.cost else [])):
            if not expression.names:
                raise UsageError(f"{expression.text!r} names no dimension")
            _known("dimension", expression.names, names)
        ranks = _sizes(LEADING, dims.pop(LEADING, range(MAX_RANK + 1) if has_leading else 0))
        if ranks[-1] > MAX_RANK:
            raise UsageError(f"dims['...'] lists how many axes '...' stands for, from 0 to {MAX_RANK}")
        bare = any(param.leading and not param.dims for param in self.inputs) and len(ranks) > 1
        sizes = {name: _sizes(name, dims[name]) if name in dims else _ANY_SIZE for name in names}
        computed = [axis for p in (*self.inputs, *self.outputs) for axis in p.dims or () if not axis.is_name]
        positive = [f"{axis.text} >= 1" for axis in computed if axis.names and axis.names <= set(names)]
        requirements = (*self.constraints, *map(parse_expression, dict.fromkeys(positive)))
        return {
            "ranks": tuple(int(rank) for rank in ranks if rank or not bare),
            "dims": dims,
            "sizes": sizes,
            "requirements": requirements,
            "smallest": smallest_solution(sizes, requirements),
        }

    def _unread_outputs(self) -> frozenset[str]:
        """In-place outputs for which the reference has no parameter, so the kernel can only write them."""
        parameters = None if self.reference is None else parameters_of(self.reference)
        needed = [p for p in self.inputs if not (p.optional or p.name in self.out or self.is_size(p))]
        if not has_fewer(parameters, len(needed)):
            return frozenset()
        return self.written - {parameter.name for parameter in parameters or ()}

    def _read_domains(self, domains: Mapping[str, object]) -> dict[str, Domain]:
        params = {param.name: param for param in self.inputs}
        found: dict[str, Domain] = {}
        for name in _known("input", domains, params):
            try:
                domain = found[name] = as_domain(domains[name])
                _known("input", domain.needs, params)
                _known("dimension", domain.dimensions, self.sizes)
                domain.check(params[name])
            except UsageError as error:
                raise UsageError(f"domain of {name!r}: {error}") from None
        for param in self.inputs:
            if param.scalar_type == "str" and not param.optional and param.name not in found:
                raise UsageError(f"give {param.name!r} a default, or its choices in domains=")
        needs = {name: found.get(name, Between()).needs for name in params}
        try:
            list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise UsageError(f"the domains of {' and '.join(error.args[1][1:])} need each other") from None
        return found


def canonical_dtypes(given: object) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(dtype_table.canonical, _listed(given))))
    if not names:
        raise UsageError("the list of dtypes is empty")
    return names


def per_dtype(what: str, given: PerDtype) -> dict[str, float]:
    """A tolerance for each dtype that has one."""
    if given is None:
        return {}
    table = given if isinstance(given, Mapping) else dict.fromkeys(dtype_table.NAMES, given)
    for value in table.values():
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise UsageError(f"{what} must be a finite number that is not negative, not {value!r}")
    return {dtype_table.canonical(name): float(value) for name, value in table.items()}


def _mistaken_bounds(dims: Mapping[str, object]) -> tuple[str, ...]:
    """A pair is two sizes, though in `domains` it is two bounds. Far apart, it was likely meant as those."""
    return tuple(
        f"dims gives {name} only the sizes {pair[0]} and {pair[1]}; for all between, write "
        f"range({pair[0]}, {pair[1] + 1})"
        for name, pair in dims.items()
        if isinstance(pair, tuple) and len(pair) == 2 and name != LEADING and pair[1] > 4 * pair[0]
    )


def _mistaken_choices(inputs: Sequence[Param], domains: Mapping[str, object]) -> tuple[str, ...]:
    """A list of two is two values. Unless they look like labels, they were likely meant as an array's bounds."""
    pairs = {p.name: domains.get(p.name) for p in inputs if p.dims or p.leading}
    return tuple(
        f"domains gives {name} only the values {pair[0]} and {pair[1]}; for all between, write {tuple(pair)}"
        for name, pair in pairs.items()
        if isinstance(pair, list) and len(pair) == 2
        if all(isinstance(value, int | float) and math.isfinite(value) for value in pair)
        if not set(pair) <= {-1, 0, 1}
    )


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _known(what: str, given: Iterable[str], valid: Iterable[str]) -> frozenset[str]:
    names, choices = frozenset(_listed(given)), set(valid)
    for name in sorted(names - choices):
        raise unknown(what, name, choices)
    return names


def _sizes(name: str, given: int | Iterable[int]) -> np.ndarray:
    if isinstance(given, range) and given and max(given[0], given[-1]) < 2**62:
        ordered = given if given.step > 0 else given[::-1]
        # A huge range is kept whole at its low end and sampled above.
        sparse = ordered[:: len(ordered) // 1024 + 1]
        parts = (ordered[:_MAX_LISTED_SIZES], sparse, ordered[-1:])
        sizes = np.unique(np.concatenate([np.arange(part.start, part.stop, part.step) for part in parts]))
    else:
        listed = [] if isinstance(given, range) else _listed(given)
        whole = all(isinstance(size, int | np.integer) and abs(int(size)) < 2**62 for size in listed)
        sizes = np.unique(np.array(listed if whole else [], dtype=np.int64))
    if not sizes.size or sizes[0] < 0:
        raise UsageError(
            f"dims[{name!r}] must be a range or a list of sizes that is not empty, not {given!r}"
        )
    return sizes


def _named_invariants(given: Mapping[str, Invariant] | Iterable[Invariant]) -> dict[str, Invariant]:
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        functions: Sequence[Any] = _listed(given)
        labels = [getattr(function, "__name__", "<lambda>") for function in functions]
        named = {
            f"number {index + 1}" if labels.count(label) > 1 or label == "<lambda>" else label: function
            for index, (label, function) in enumerate(zip(labels, functions, strict=True))
        }
    for label, function in named.items():
        if not callable(function):
            raise UsageError(f"invariant {label} must be a function of (inputs, output)")
    return named
