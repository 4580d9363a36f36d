"""A live call as data, from which another process can make it again. docs/failures.md gives the format.

Nothing here is code. A name is looked up, and a graph's operators must be on their framework's list.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import UsageError, one_line
from gpuemu_core.model.layouts import Layout

VERSION = 1
MOST_BYTES = 16 << 20  # of the JSON
MOST_DEPTH = 48
MOST_INPUT_BYTES = 32 << 30
# The only text among values: too poor to spell a path, a command or an expression.
SETTING = re.compile(r"[A-Za-z0-9_ ,.>-]{0,64}")

Word = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]{0,255}\Z")]
Dotted = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_.]{0,255}\Z")]
Line = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f]{0,1024}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=32)]
T = TypeVar("T")


class Data(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Tagged(Data, frozen=True, tag_field="is", tag=str.lower):
    pass


class Array(_Tagged, frozen=True):
    """One of the call's inputs."""

    index: Count


class Use(_Tagged, frozen=True):
    """A value of the enclosing graph, which numbers its parameters first and then its nodes."""

    index: Count


class Special(_Tagged, frozen=True):
    """What JSON has no word for."""

    name: Literal["inf", "-inf", "nan", "..."]


class Items(_Tagged, frozen=True):
    kind: Literal["list", "tuple", "slice", "set"]
    items: list[Value]


class Table(_Tagged, frozen=True):
    items: dict[Line, Value]


class Constant(_Tagged, frozen=True):
    """A framework's dtype, device or operator."""

    framework: Word
    name: Dotted


class Named(_Tagged, frozen=True):
    """A user's function, class or kernel, as `module:name` or `file.py:name`."""

    target: Line


class Instance(_Tagged, frozen=True):
    """An object of that class with these attributes. No constructor is called."""

    kind: Value
    state: dict[Line, Value]
    methods: dict[Line, Value] = {}  # functions that were bound to this very object, as a patched forward is


class Bound(_Tagged, frozen=True):
    """A method or a partial function."""

    function: Value
    args: list[Value]
    kwargs: dict[Word, Value] = {}


class Read(_Tagged, frozen=True):
    """A part of an argument, by a path such as `q.transpose(1, 2)`, as a watch's map of arguments gives it."""

    root: Value
    path: Line


class View(_Tagged, frozen=True):
    """A tensor within the memory of another, which has one axis."""

    framework: Word
    memory: Value
    shape: Sizes
    strides: Sizes
    offset: Count


class Missing(_Tagged, frozen=True):
    """What was left out. Using it is an error."""

    what: Line
    local: Count | None = None  # The process that saves the call still has it, under this number.


class Node(Data, frozen=True):
    op: Dotted
    args: list[Value] = []
    kwargs: dict[Word, Value] = {}
    label: Word | None = None  # Nodes with one label, in a kernel and in its reference, should agree.
    writes: bool = False  # to one of its arguments


class Graph(_Tagged, frozen=True):
    framework: Word
    parameters: Annotated[int, Meta(ge=0, le=100_000)]
    nodes: list[Node]
    result: Value
    imports: list[Line] = []  # modules or files that register its custom operators


class Compiled(_Tagged, frozen=True):
    """A function or a graph, as its framework's compiler makes it."""

    framework: Word
    function: Value
    options: dict[Dotted, Value] = {}
    dynamic: bool = False
    is_compiled: bool = False  # The function comes compiled, and needs only these settings.
    backend: Value = None  # if not the usual one
    lowerings: dict[Dotted, Value] = {}  # by operator, those that the program put in place of the compiler's
    lacks: list[Line] = []  # what else it had put into the compiler, and could not be saved


class Launch(_Tagged, frozen=True):
    """A GPU kernel with its grid."""

    framework: Word
    kernel: Value
    grid: Sizes
    is_decorated: bool = False  # Its reference is the one that its decorator names today.
    names: dict[Word, Word] = {}  # from the op's name for an argument to the kernel's


class Program(_Tagged, frozen=True):
    """A function in a form of its framework's own, which that framework's saver checks and builds."""

    framework: Word
    document: dict[str, Any]


Value = (
    None | bool | int | float | str | Array | Use | Special | Items | Table | Constant
    | Named | Instance | Bound | Missing | Graph | Compiled | Launch | Program
    | Read | View
)  # fmt: skip


class Input(Data, frozen=True):
    name: Word
    shape: Sizes
    dtype: Word
    strides: Sizes | None = None
    place: Literal["device", "host", "numpy"] = "device"
    is_weight: bool = False


class Call(_Tagged, frozen=True):
    function: Value
    args: list[Value] = []
    kwargs: dict[Word, Value] = {}


class OpCall(_Tagged, frozen=True):
    """An op as the reference."""

    op: Line
    inputs: dict[Word, Value]
    out: Value = None  # where the kernel puts its result, if it returns none
    inplace: bool = False


class Way(Data, frozen=True):
    """One way to make the call again."""

    what: Line  # for the reader
    kernel: Call
    reference: Call | OpCall | None  # None for the kernel's eager twin, or the emulator's run of a launch
    result: Line | None = None  # the path to the part of the result that is judged
    is_recording: bool = False  # It shows what ran then, and no edit can change it.
    sources: dict[Line, Line] = {}  # the files that it ran, each with its SHA-256


class Saved(Data, frozen=True):
    version: int
    framework: Word
    inputs: list[Input]
    ways: Annotated[list[Way], Meta(min_length=1, max_length=8)]
    is_twin: bool = False  # The reference is the kernel's own source.
    mode: Word | None = None  # the format that autocast, or a setting such as tf32, let float32 have
    precision: Word | None = None
    atol: dict[Word, float] = {}
    rtol: dict[Word, float] = {}
    gradient: Line | None = None  # that was wrong, if the backward pass failed
    has_campaign: bool = False  # The kernel has a name and an op, so it is first tried as any campaign's is.
    # What earlier replays found: a way, a device and a draw that failed; and ways that never showed the fault.
    shown: tuple[Count, Word, Count] | None = None
    blind: list[Count] = []


class _Versioned(Struct):
    version: int


def to_text(saved: Saved) -> str:
    return msgspec.json.encode(saved).decode()


def parse(text: str, source: object) -> Saved:
    """Raises UsageError unless it is whole, within the limits, and refers only to what it holds."""
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise UsageError(f"{source} holds a call saved in version {version}; upgrade gpuemu to run it")
        saved = msgspec.json.decode(text, type=Saved)
        _check_inputs(saved.inputs)
        _check(saved.ways, len(saved.inputs), 0, 0)
    except UsageError:
        raise
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"{source} is damaged: in its saved call, {one_line(error)[:300]}") from None
    return saved


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, Struct):
        return list(msgspec.structs.astuple(value))
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []


def find(kind: type[T], value: Any, *, skipping: tuple[type, ...] = ()) -> Iterator[T]:
    if isinstance(value, kind):
        yield value
    if not isinstance(value, skipping):
        for part in parts_of(value):
            yield from find(kind, part, skipping=skipping)


def rewritten(value: Any, change: Callable[[Any], Any]) -> Any:
    """`change` gives a replacement, or NotImplemented to have the value's parts looked at."""
    if (changed := change(value)) is not NotImplemented:
        return changed
    if isinstance(value, Struct):
        return type(value)(*(rewritten(part, change) for part in msgspec.structs.astuple(value)))
    if isinstance(value, dict):
        return {key: rewritten(part, change) for key, part in value.items()}
    return [rewritten(part, change) for part in value] if isinstance(value, list) else value


def _check_inputs(inputs: list[Input]) -> None:
    total = 0
    for each in inputs:
        if each.dtype not in dtypes.NAMES:
            raise ValueError(f"{each.name} has the unknown dtype {each.dtype}")
        if each.strides is not None and len(each.strides) != len(each.shape):
            raise ValueError(f"the shape and strides of {each.name} do not fit")
        span = Layout(each.shape, each.strides).extent if each.strides else 0
        total += max(span, math.prod(size or 1 for size in each.shape)) * dtypes.to_numpy(each.dtype).itemsize
    if total > MOST_INPUT_BYTES:
        raise ValueError(f"the inputs take over {MOST_INPUT_BYTES >> 30} GiB")
    names = {each.name for each in inputs}
    if len(names) < len(inputs) or any(map(keyword.iskeyword, names)):
        raise ValueError("two inputs have one name, or one is a keyword")


def _check(value: Any, arrays: int, uses: int, depth: int) -> None:
    if depth > 2 * MOST_DEPTH:  # A level is a struct and its list.
        raise ValueError("values are nested too deeply")
    if isinstance(value, Array | Use) and value.index >= (arrays if isinstance(value, Array) else uses):
        raise ValueError(f"{type(value).__name__.lower()} {value.index} is not defined before its use")
    if isinstance(value, Items) and value.kind == "slice" and len(value.items) != 3:
        raise ValueError("a slice does not have three parts")
    # These names become keywords in generated source.
    if isinstance(value, Node | Call | Bound) and any(map(keyword.iskeyword, value.kwargs)):
        raise ValueError("an argument is named with a keyword")
    if isinstance(value, Items | Table | Instance | Bound | Node | Call | OpCall):
        held = [each for part in parts_of(value) if isinstance(part, list | dict) for each in parts_of(part)]
        if not all(SETTING.fullmatch(x) for x in held if isinstance(x, str)):
            raise ValueError("it holds text that is not a setting")
    if isinstance(value, Graph):
        for at, part in enumerate([*value.nodes, value.result]):
            _check(part, 0, value.parameters + at, depth + 2)
        return
    for part in parts_of(value):
        _check(part, arrays, uses, depth + 1)
