"""A call that a compiler is tracing: its arrays have shapes, and get their values later or never."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuemu_core.base import dtypes
from gpuemu_core.base.errors import ValidationError
from gpuemu_core.live import made_up_inputs, trees
from gpuemu_core.live.checks import TOO_LARGE, elements
from gpuemu_core.live.site import LiveSite
from gpuemu_core.model.registration import suspended
from gpuemu_core.plugin.live import Form, Function, Unchecked

# Of all the arrays of one call: those made up for it, and those that a running program sends to the host.
MOST_GENERATED_BYTES, MOST_SENT_BYTES = 2**30, 2**28


class StagedCall:
    """Keeps no array, so a compiled program may hold it."""

    def __init__(self, site: LiveSite, framework: str, precision: str | None) -> None:
        self.site, self._framework, self.precision = site, framework, precision
        self.forms: list[Form] = []
        self.settings: tuple[Any, ...] = ()
        self._templates: list[Any] = []

    def add_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the arrays among them, the weights of layers included."""
        given = (*args, *kwargs.values())
        self.settings = tuple(value for value in given if isinstance(value, int | float | str))
        return self._add([list(args), dict(kwargs)])

    def add_result(self, result: Any) -> list[Any]:
        return self._add(result)

    @property
    def key(self) -> tuple[Hashable, ...]:
        return (*((form.shape, form.dtype) for form in self.forms), *self.settings)

    def refuse_beyond(self, limit: int) -> None:
        if sum(elements(form.shape) * dtypes.to_numpy(form.dtype).itemsize for form in self.forms) > limit:
            raise Unchecked(TOO_LARGE)

    def generate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One made-up value for each array of the arguments."""
        self.refuse_beyond(MOST_GENERATED_BYTES)
        return made_up_inputs.generate(self.site.contract, args, kwargs)

    def generate_again(self) -> list[Any]:
        """As `generate`, once the call is over."""
        forms = self.forms[self._templates[0][1]]
        blanks = [np.broadcast_to(np.zeros((), dtypes.to_numpy(form.dtype)), form.shape) for form in forms]
        return self.generate(*self._built(blanks)[0])

    def with_arguments(self, function: Function, *arrays: Any) -> Any:
        args, kwargs = self._built(arrays)[0]
        return function(*args, **kwargs)

    def submit(self, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, **options: Any) -> None:
        self.site.submit(args, kwargs, result, framework=self._framework, precision=self.precision, **options)

    def receive(self, arrays: Sequence[Any], **options: Any) -> None:
        """Judge the call on the values that a running program gave its arguments and its result."""
        with self.counting_problems():
            (args, kwargs), result = self._built(arrays)
            self.submit(args, kwargs, result, **options)

    def receive_backward(
        self,
        arrays: Sequence[Any],
        upstream: Sequence[Any],
        gradients: Sequence[Any],
        *,
        generated: bool = False,
    ) -> None:
        """As `receive`, with a gradient or None for each array of the result, and for each of the arguments."""
        (args, kwargs), result = self._built(arrays)
        given, made = arrays[: len(gradients)], arrays[len(gradients) :]
        flowing = {id(array): each for array, each in zip(made, upstream, strict=True)}
        self.site.backward.submit(
            args,
            kwargs,
            result,
            [flowing.get(id(value)) for _, value in trees.results(result)],
            {id(array): each for array, each in zip(given, gradients, strict=True) if each is not None},
            framework=self._framework,
            precision=self.precision,
            generated=generated,
        )

    @contextlib.contextmanager
    def counting_problems(self, *, is_backward: bool = False) -> Iterator[None]:
        try:
            yield
        except ValidationError:
            raise
        except Exception as error:  # noqa: BLE001 - counted and logged; it must not fail the user's program
            (self.site.backward if is_backward else self.site).error(error)

    def _add(self, value: Any) -> list[Any]:
        tree = trees.Tree(objects=False)
        template, start = tree.add(value, ""), len(self.forms)
        arrays = [leaf.array for leaf in tree.leaves]
        self.forms += [leaf.adapter.form(leaf.array) for leaf in tree.leaves]
        for leaf in tree.leaves:
            leaf.array = None
        self._templates.append((template, slice(start, len(self.forms))))
        return arrays

    def _built(self, arrays: Sequence[Any]) -> list[Any]:
        known = [(template, part) for template, part in self._templates if part.stop <= len(arrays)]
        return [trees.build(template, arrays[part]) for template, part in known]


def unbound(kernel: Any, source: Function) -> Function:
    """The Python function that `kernel` was compiled from, with a way back for `bind_reference`."""

    @functools.wraps(source, updated=())
    def twin(*args: Any, **kwargs: Any) -> Any:
        return source(*args, **kwargs)

    vars(twin)["compiled_as"] = kernel
    return twin


def run_alone(run: Callable[[], Any]) -> Any:
    """Run a kernel outside the program that called it."""
    try:
        with suspended():
            return run()
    except Unchecked:
        raise
    except Exception as error:
        # It needs what only its caller has: an outer tracer, a mesh axis, or values of a special kind.
        raise Unchecked("cannot run alone") from error
