"""Saving a failed call of a `tf.function`, and making it again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuemu_core.sdk.kernels import Saver
from gpuemu_core.sdk.live import Check, Observer, Request
from gpuemu_core.sdk.saving import Own, data
from gpuemu_tf import calls, documents
from gpuemu_tf.operations import private_variable
from gpuemu_tf.twin import GraphProgram


class TensorFlowSaver(Saver):
    has_twin_check = True

    def built(self, value: Own, build: Callable[[data.Value], Any], device: str) -> Any:
        if isinstance(value, data.Program):
            return documents.restored(value.document)
        return super().built(value, build, device)

    def as_weight(self, array: Any) -> Any:
        return private_variable(array)

    def twin_check(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        observer: Observer,
        request: Request,
    ) -> Check:
        concrete, flat = calls.concrete_call(function, args, kwargs)
        return calls.check_of(GraphProgram.of(concrete), flat, observer, request)

    def source(self, value: Own, spell: Callable[[data.Value], str], define: Callable[[str], str]) -> str:
        if not isinstance(value, data.Program):
            return super().source(value, spell, define)
        define("from gpuemu_tf.documents import restored")
        return f"restored({value.document!r})"

    def array_source(self, values: str, given: data.Input, device: str, define: Callable[[str], str]) -> str:
        define("import tensorflow as tf")
        kind = "Variable" if given.is_weight else "constant"
        return f"tf.{kind}({super().array_source(values, given, device, define)})"
