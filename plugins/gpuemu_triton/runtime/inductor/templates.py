"""Choosing among Inductor's Triton templates without timing them, as for `max-autotune` and FlexAttention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpuemu_device.patches import Patch, around
from gpuemu_device.recording import Recording, emulating, unsupported
from gpuemu_triton.runtime.inductor.launching import CHOICE, first_usable, launcher


def _select(
    original: Callable[..., Any],
    selector: Any,
    /,
    name: str,
    choices: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    from torch._inductor.select_algorithm import ExternKernelCaller, TritonTemplateCaller

    session, layout = emulating(), kwargs.get("layout") or args[1]
    if session is not None and choices and layout.device.type == "cuda":
        # A library's kernel is what the default mode calls, and no generated code.
        templates = [each for each in choices if isinstance(each, TritonTemplateCaller)]
        libraries = [each for each in choices if isinstance(each, ExternKernelCaller)]
        if not (templates or libraries):
            raise unsupported(
                f"Inductor's {name} has only {type(choices[0]).__name__}, which is not emulated"
            )
        choices = [_template(session, templates)] if templates else libraries[:1]
    return original(selector, name, choices, *args, **kwargs)


def _template(session: Recording, templates: Sequence[Any]) -> Any:
    from torch._inductor.codecache import PyCodeCache

    from gpuemu_device.torch_cuda.compiler.guards import require

    def build(index: int) -> Any:
        built = templates[index].bmreq
        module = PyCodeCache.load_by_key_path(built.module_cache_key, built.module_path)
        launcher(session, getattr(module, built.kernel_name), 0)
        return templates[index]

    def wanted() -> int:
        now = emulating()
        return ((now and now.request.config) or 0) % count

    count = len(templates)
    if count == 1:
        return templates[0]
    first, chosen = wanted(), first_usable(session, count, build)
    require(lambda: wanted() == first, f"gpuemu asks for template {first} of {count}")
    _label(chosen, count)
    return chosen


def _label(template: Any, count: int) -> None:
    """The kernel that it renders has one config. Its launches are to say what it was chosen from."""
    make = template.make_kernel_render
    label = f"inductor_meta={{{CHOICE!r}: {(template.description, count)!r}, "

    def make_labelled(*args: Any, **kwargs: Any) -> Any:
        kernel, render = make(*args, **kwargs)
        lines = kernel.jit_lines
        kernel.jit_lines = lambda: lines().replace("inductor_meta={", label, 1)
        return kernel, render

    template.make_kernel_render = make_labelled


PATCHES: dict[str, Callable[[Any], list[Patch]]] = {
    "torch._inductor.select_algorithm": lambda module: [
        around(module.AlgorithmSelectorCache, "__call__", _select)
    ]
}
