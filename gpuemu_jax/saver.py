"""Saving a failed call of a jitted function, and making it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.kernels import Saver
from gpuemu_core.sdk.live import Check, Observer, Request
from gpuemu_core.sdk.saving import Describes, Own, data
from gpuemu_jax.twin import calls, documents

_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class JaxSaver(Saver):
    has_twin_check = True

    def described(self, value: Any, describer: Describes, path: str) -> data.Value:
        if not calls.is_jitted(value):
            return None
        if (named := describer.name_of(value)) is not None:
            return named
        settings = {name: list(getattr(value._jit_info, name)) for name in _OPTIONS}
        options: dict[str, data.Value] = {
            name: data.Items("tuple", each) for name, each in settings.items() if each
        }
        return data.Compiled("jax", describer.describe(value.__wrapped__, path), options)

    def built(self, value: Own, build: Callable[[data.Value], Any], device: str) -> Any:
        if isinstance(value, data.Program):
            return documents.restored(value.document)
        if not isinstance(value, data.Compiled):
            return super().built(value, build, device)
        if unknown := value.options.keys() - set(_OPTIONS):
            raise UsageError(f"{min(unknown)} is not an option that a record may give jax.jit")
        return jax.jit(build(value.function), **{name: build(each) for name, each in value.options.items()})

    def twin_check(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        observer: Observer,
        request: Request,
    ) -> Check:
        trace = calls.Traced.for_call(function, args, kwargs)
        return trace.check(calls.split(function, args, kwargs)[1], observer, request)

    def source(self, value: Own, spell: Callable[[data.Value], str], define: Callable[[str], str]) -> str:
        if isinstance(value, data.Program):
            define("from gpuemu_jax.twin.documents import restored")
            return f"restored({value.document!r})"
        if not isinstance(value, data.Compiled):
            return super().source(value, spell, define)
        define("import jax")
        options = (f"{name}={spell(value.options[name])}" for name in _OPTIONS if name in value.options)
        return f"jax.jit({', '.join([spell(value.function), *options])})"

    def array_source(self, values: str, given: data.Input, device: str, define: Callable[[str], str]) -> str:
        define("import jax")
        return f"jax.numpy.asarray({super().array_source(values, given, device, define)})"
