"""The layers that are watched, and what each should compute."""

from __future__ import annotations

import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuemu_core.sdk.kernels import SUSPENDED, Function, Unchecked
from gpuemu_core.sdk.live import LOG, described
from gpuemu_torch.layers import originals
from gpuemu_torch.layers.formulas import FORMULAS
from gpuemu_torch.layers.rest import Rest
from gpuemu_torch.layers.site import LayerSite

EAGER_ATTENTION = "eager_attention_forward"
# A program that changes a layer for each request gets this many checks beyond the budget.
_MOST_REVISIONS = 8


class Kind(enum.Enum):
    NORM = enum.auto()
    ACTIVATION = enum.auto()
    MLP = enum.auto()
    ROTARY = enum.auto()
    ATTENTION_BLOCK = enum.auto()  # a module, with its projections
    ATTENTION = enum.auto()  # the function that it calls


@dataclass(frozen=True)
class Origin:
    """The library's class that a module is, or took the place of."""

    kind: Kind
    original: type
    entry: str = "forward"
    # The attributes of the module that was replaced, where it was seen.
    settings: Mapping[str, Any] = field(default_factory=dict)


class Layer:
    """One instance, or one function as an instance calls it."""

    def __init__(self, name: str, origin: Origin, function: str | None = None) -> None:
        self.name, self.origin, self.function = name, origin, function
        self.kind, self.site = origin.kind, LayerSite(name)
        self.functions: list[Layer] = []
        self.revisions: set[Hashable] = set()
        self.rest = Rest()  # that of its model, if it has one
        self.traces = 0  # compiled graphs that it is in

    @functools.cached_property
    def variables(self) -> Mapping[str, Any]:
        """The globals in which the original forward looks its functions up."""
        return originals.source_of(self.origin.original).variables

    def current(self, module: Any) -> Any:
        """What stands in a function's place now."""
        found = self.variables.get(self.function or "")
        if self.kind is Kind.ATTENTION:
            return self.variables["ALL_ATTENTION_FUNCTIONS"].get(implementation_of(module), found)
        return found

    def is_new(self, revision: Hashable) -> bool:
        """Whether the layer's code is not what an earlier check saw."""
        if revision in self.revisions or len(self.revisions) >= _MOST_REVISIONS:
            return False
        self.revisions.add(revision)
        return True

    def inner_layers(self, module: Any) -> list[Layer]:
        children = [] if self.function else list(module.modules())[1:]
        return [*self.functions, *filter(None, map(layer_of, children))]


# By id: this is read on every call, and a module may define equality.
LAYERS: dict[int, Layer | None] = {}
# For each base class whose instances are not met before their first call: who watches them, given one
# and the outermost module that holds it.
ADOPTERS: dict[type, Callable[[Any, Any], None]] = {}


def layer_of(module: Any) -> Layer | None:
    return LAYERS.get(id(module))


def adopt(module: Any, holders: Callable[[], list[Any]]) -> Layer | None:
    """For a module that is not in `LAYERS`. `holders` gives the modules whose calls are under way."""
    if SUSPENDED.get():  # It is a copy of gpuemu's own.
        return None
    if adopter := next((ADOPTERS[base] for base in type(module).__mro__ if base in ADOPTERS), None):
        holding = (each for each in holders() if any(inner is module for inner in each.modules()))
        try:
            adopter(module, next(holding, module))
        except Exception as error:  # noqa: BLE001 - it must not reach the request
            LOG.warning("gpuemu: %s goes unchecked: %s", type(module).__name__, described(error))
    register(module, layer_of(module))
    return layer_of(module)


def register(module: Any, layer: Layer | None) -> None:
    if id(module) not in LAYERS:
        weakref.finalize(module, LAYERS.pop, id(module), None).atexit = False
    LAYERS[id(module)] = layer


def implementation_of(module: Any) -> str:
    config = vars(module).get("config")
    return "eager" if config is None else vars(config).get("_attn_implementation_internal") or "eager"


@functools.cache
def reference_for(original: type, member: str, *, is_method: bool = True) -> Function:
    """The library's own code if its file is as it was installed; otherwise a built-in, where there is one."""
    source = originals.source_of(original)
    formula = FORMULAS.get(original.__name__ if is_method else f"{original.__name__}.{member}")
    is_torch = source.name.startswith("torch.")
    if member != "forward_native" and not is_torch and not source.is_as_installed:
        if formula is not None:
            return formula
        if source.is_as_installed is False:
            raise Unchecked("its file was edited, and it has no built-in")
    if is_method:
        return _taking_self(originals.methods_of(original)[member], original)
    return originals.rebound(source.at_import[member])


def _taking_self(method: Any, kind: type) -> Function:
    if inspect.isfunction(method):
        return method
    bound = method.__get__(None, kind)  # a static method, or a class's

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return bound(*args, **kwargs)

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(call)["__signature__"] = inspect.Signature([receiver, *inspect.signature(bound).parameters.values()])
    return call
