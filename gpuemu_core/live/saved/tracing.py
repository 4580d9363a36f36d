"""Recording what a function really does, by running it once more in the user's process.

It gets a private copy of its objects, and generated values: only weights are the program's, and those are read.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from gpuemu_core.base import dtypes
from gpuemu_core.live import trees
from gpuemu_core.live.privacy import described
from gpuemu_core.live.saved import names, values
from gpuemu_core.live.saved.building import Builder
from gpuemu_core.live.saved.describing import Describer
from gpuemu_core.live.saved.savers import saver_for
from gpuemu_core.model import saved as data
from gpuemu_core.model.saved import Call
from gpuemu_core.plugin.saving import Unsaved

_MOST_BYTES = 256 << 20  # of generated values
_NATIVE = "it calls a kernel of its own"


class Raised(Unsaved):
    """The function does not run on what the record holds of its arguments."""


class _Inputs:
    is_reference = False

    def __init__(self, describer: Describer, call: Call, framework: str, device: str) -> None:
        self._describer = describer
        used = {array.index for array in data.find(data.Array, call)}
        kept = {at for at in used if describer.slots[at].is_weight and describer.slots[at].array is not None}
        made = {at: describer.inputs[at] for at in used - kept}
        if sum(math.prod(x.shape) * dtypes.to_numpy(x.dtype).itemsize for x in made.values()) > _MOST_BYTES:
            raise Unsaved("its inputs are too large to trace")
        arrays = {at: describer.slots[at].array for at in kept}
        for at, each in made.items():
            arrays[at] = values.placed(
                each, values.generated(each, "gaussian", "zeros", 1, 0), framework, device
            )
        self.by_index = [arrays.get(at) for at in range(len(describer.inputs))]
        self.given: Sequence[Any] = list(arrays.values())
        self.private: Sequence[Any] = [arrays[at] for at in made]
        self._indices = {id(array): at for at, array in arrays.items()}

    def index_of(self, array: Any) -> int:
        known = self._indices.get(id(array))
        return self._describer.index_of(array) if known is None else known


def traced(
    describer: Describer,
    call: Call,
    framework: str,
    mode: str | None,
    *,
    as_saved: bool = False,
    is_reference: bool = False,
) -> tuple[Call, set[str]]:
    """The call as a graph, and the files whose code ran. Raises Unsaved.

    With `as_saved`, it gets only what another process could load.
    """
    saver, places = saver_for(framework), {slot.form.device for slot in describer.slots}
    # Only the program's own thread has the emulated device.
    device = "cuda" if "cuda" in places else "cpu"
    with saver.aside(device, [slot.array for slot in describer.slots]):
        inputs = _Inputs(describer, call, framework, device)
        inputs.is_reference = is_reference
        try:
            built = Builder(device, describer.loaded, () if as_saved else describer.local).call(
                call, inputs.by_index
            )
            function, args, kwargs = _with_own_variables(*built)
            modules: set[str] = set()

            def run() -> Any:
                with _watching(modules):
                    return function(*args, **kwargs)

            graph = saver.trace(run, inputs, mode)
        except Unsaved:
            raise
        except Exception as error:  # noqa: BLE001 - the user's code, on arguments that it has not seen
            kind = Unsaved if "emulated" in places else Raised
            raise kind(f"on generated values it raises {described(error)}") from None
    return graph, set(filter(None, (names.source_of(sys.modules.get(name)) for name in modules)))


def _with_own_variables(function: Any, args: Any, kwargs: Any) -> Any:
    """So that a counter or a cache in the function's module is left as it was."""
    tree = trees.Tree(functions=True)
    tree.adopt(function)
    template = tree.add([function, args, kwargs], "")
    return trees.build(template, [leaf.array for leaf in tree.leaves])


@contextlib.contextmanager
def _watching(modules: set[str]) -> Iterator[None]:
    """Stops native code before it runs: a trace cannot see what that does, nor say that it is harmless."""
    is_stopped = False

    def watch(frame: FrameType, event: str, called: Any) -> None:
        nonlocal is_stopped
        if event == "call":
            module = str(frame.f_globals.get("__name__"))
            modules.update([] if trees.is_library(module) else [module])
            is_stopped = module.startswith(("triton.runtime", "gpuemu_triton"))
        elif event == "c_call":
            module = getattr(called, "__module__", None) or "builtins"
            is_stopped = not trees.is_library(module) and not trees.is_library(
                frame.f_globals.get("__name__")
            )
        if is_stopped:
            raise Unsaved(_NATIVE)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)
    if is_stopped:  # The code caught it, and went another way.
        raise Unsaved(_NATIVE)
