"""Recording what a program asks Triton to launch, and compiling it for real.

Every private Triton interface that lint uses is here; tests/lint/test_triton_targets.py is the canary.
"""

from __future__ import annotations

import contextlib
import enum
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import triton
import wrapt
from triton._C import libtriton
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from gpuemu_core.sdk.basics import KernelFault, Unsupported
from gpuemu_lint.cache import Built
from gpuemu_lint.inputs.triton_builds import measure_build, option_labels

# Its front end raises its own errors, and its passes RuntimeError.
COMPILE_ERRORS = (triton.TritonError, RuntimeError)
# Triton's front end calls `ast.parse`, which in Python 3.11 fails if two threads are inside it.
_one_at_a_time = wrapt.synchronized(threading.RLock())


@dataclass(frozen=True)
class Specialisation:
    name: str
    variant: str
    source: Any  # an ASTSource
    target: Any
    options: Any
    identity: str  # equal for cases that lead to the same code

    @property
    def key(self) -> str:
        return f"{self.name}[{self.variant}]"

    def fingerprint(self) -> list[str]:
        """All that decides the machine code. The IR stands for the source, with its globals and helpers."""
        backend = triton.compiler.make_backend(self.target)
        context = libtriton.ir.context()
        libtriton.ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(self.options)
        module = self.source.make_ir(self.target, self.options, codegen, backend.get_module_map(), context)
        library = os.stat(libtriton.__file__)
        environment = sorted(libtriton.get_cache_invalidating_env_vars().items())
        toolchain = [
            triton.__version__,
            library.st_size,
            library.st_mtime_ns,
            get_ptxas(self.target.arch).version,
        ]
        return [str(module), str(self.options.hash()), backend.hash(), str(toolchain), str(environment)]

    def build(self) -> Built:
        compiled = triton.compile(self.source, target=self.target, options=vars(self.options))
        stages = compiled.asm
        return measure_build(
            compiled.metadata._asdict(), stages["cubin"], stages.get("ptx", ""), stages.get("ttir", "")
        )


@dataclass
class Recorder:
    """While `case` is empty, a launch is labelled by its first tensor."""

    case: str = ""
    found: dict[tuple[str, str], Specialisation] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _binders: dict[int, Any] = field(default_factory=dict)
    _stopped: set[str] = field(default_factory=set)
    _trying_configs: bool = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it inside an emulated session, so that it wraps the emulator's own patches."""
        run_function, run_tuner = JITFunction.run, Autotuner.run

        def launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            self._record(function, args, kwargs)
            if self._trying_configs:
                return None
            try:
                return run_function(function, *args, grid=grid, warmup=warmup, **kwargs)
            except (KernelFault, Unsupported) as error:
                if (name := function.__name__) not in self._stopped:
                    self._stopped.add(name)
                    reason = str(error).partition("\n")[0]
                    self.notes.append(f"{name} was measured, but the emulator did not finish it: {reason}")
                return None

        def tune(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            self._record_configs(tuner, args, kwargs)
            return None if self._trying_configs else run_tuner(tuner, *args, **kwargs)

        with mock.patch.object(JITFunction, "run", launch), mock.patch.object(Autotuner, "run", tune):
            yield

    def _record_configs(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Pruned configs too: another shape may keep them."""
        outer, self._trying_configs = self._trying_configs, True
        try:
            for config in tuner.configs:
                settings = {**kwargs, **config.all_kwargs()}
                if config.pre_hook and _has_descriptor([*args, *kwargs.values()]):
                    # Such a hook sets the descriptors' block shapes, which are part of the signature.
                    config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **settings})
                try:
                    tuner.fn.run(*args, **settings)
                except ValueError as error:  # an option that this architecture lacks, such as num_ctas=2
                    self.notes.append(f"a config of {tuner.base_fn.__name__} was left out: {error}")
        finally:
            self._trying_configs = outer

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = {**kwargs, "debug": kwargs.get("debug", function.debug) or triton.knobs.runtime.debug}
        if id(function) not in self._binders:  # Triton's own, whatever the emulator does to its caches
            self._binders[id(function)] = function.create_binder()
        *_, target, backend, bind = self._binders[id(function)]
        bound, specialisation, given = bind(*args, **kwargs)
        options, signature, constants, attributes = function._pack_args(
            backend, kwargs, bound, specialisation, given
        )
        declared = (parameter.name for parameter in function.params if parameter.is_constexpr)
        labels = [self.case or _first_tensor(bound), *(f"{name}={_spelt(bound[name])}" for name in declared)]
        variant = ", ".join(filter(None, [*labels, *option_labels(vars(options))]))
        source = function.ASTSource(function, signature, constants, attributes)
        source.make_ir, source.hash = _one_at_a_time(source.make_ir), _one_at_a_time(source.hash)
        identity = repr([id(function), specialisation, options])
        found = Specialisation(function.__name__, variant, source, target, options, identity)
        self.found.setdefault((variant, identity), found)


@contextlib.contextmanager
def private_builds() -> Iterator[None]:
    """Triton's own cache is not used: it ignores which file a kernel is in, and would give wrong lines."""
    with (
        tempfile.TemporaryDirectory() as folder,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        triton.knobs.cache.dir = folder
        triton.knobs.compilation.always_compile = True
        triton.knobs.compilation.store_binary_only = False
        yield


def _has_descriptor(values: list[Any]) -> bool:
    return any(hasattr(value, "block_shape") for value in values)


def _first_tensor(arguments: Mapping[str, Any]) -> str:
    for value in arguments.values():
        tensor = value.base if hasattr(value, "block_shape") else value
        if hasattr(tensor, "data_ptr") and hasattr(tensor, "shape"):
            return f"{str(tensor.dtype).removeprefix('torch.')} {'x'.join(map(str, tensor.shape))}".strip()
    return "no tensor"


def _spelt(value: Any) -> str:
    """A constexpr as text that is the same in every run."""
    if isinstance(value, triton.language.constexpr):
        return _spelt(value.value)
    if isinstance(value, tuple | list):
        return f"({' '.join(map(_spelt, value))})"
    if isinstance(value, enum.Enum):
        return value.name
    return str(getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value)))
