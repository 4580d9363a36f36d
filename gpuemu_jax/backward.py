"""Checking the backward pass of a decorated kernel, whenever a program traces one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gpuemu_core.sdk.kernels import SUSPENDED, Function
from gpuemu_core.sdk.live import made_up_inputs, staged, trees
from gpuemu_jax import alone
from gpuemu_jax.tangents import Flow, tapped


class Backward:
    """Of one traced call. It keeps none of the call's tracers."""

    def __init__(self, call: staged.StagedCall, function: Function, arrays: Sequence[Any]) -> None:
        self._call, self._function, self._site = call, function, call.site
        self._arrays: Sequence[Any] = arrays
        self._types = list(map(jax.typeof, arrays))
        self._entered: list[int] = []  # the arguments whose real gradients are heard of
        self._upstream: Flow | None = None

    def entering(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """What to call the kernel with. Containers stay the caller's own, so the arrays in them are left out."""
        if not self._site.mode_is_set:
            return args, kwargs
        given = [*args, *kwargs.values()]
        nested = trees.arrays_in([value for value in given if not isinstance(value, jax.core.Tracer)])
        direct = set(map(id, given)) - set(map(id, nested))
        self._entered = [
            at for at, array in enumerate(self._arrays) if id(array) in direct and _is_traced_float(array)
        ]
        arrays = [self._arrays[at] for at in self._entered]
        new = dict(zip(map(id, arrays), tapped(arrays, self._sample), strict=True)) if arrays else {}
        return [new.get(id(x), x) for x in args], {name: new.get(id(x), x) for name, x in kwargs.items()}

    def leaving(self, result: Any, results: Sequence[Any]) -> Any:
        """What to return in the result's place."""
        arrays, self._arrays = self._arrays, ()
        leaves, structure = jax.tree.flatten(result)
        floats = [array for array in results if _is_traced_float(array)]
        if not floats or not set(map(id, floats)) <= set(map(id, leaves)):
            return result
        made = tapped(results, self._heard, arrays, with_values=bool(self._entered))
        new = {id(old): each for old, each in zip(results, made, strict=True) if _is_traced_float(old)}
        return structure.unflatten(new.get(id(leaf), leaf) for leaf in leaves)

    def _heard(self, flow: Flow) -> None:
        if SUSPENDED.get():
            return
        self._upstream = flow if self._entered else None
        flows = tuple(flow.is_used)
        wanted = [at for at, is_so in enumerate(flow.is_perturbed) if is_so and not self._types[at].weak_type]
        with self._call.counting_problems(is_backward=True):
            if wanted and any(flows) and self._is_due(("traced", flows, *flow.is_perturbed)):
                self._check_generated(wanted, flows)

    def _is_due(self, key: tuple[Any, ...]) -> bool:
        return self._site.backward.due((*key, *self._call.key))

    def _check_generated(self, wanted: Sequence[int], flows: Sequence[bool]) -> None:
        """Only for the arguments that the program differentiates, and from the results that it uses."""
        call, count = self._call, len(self._types)
        with alone.outside_the_program():
            made = list(map(alone.as_given, call.generate_again(), self._types))
            forms = zip(enumerate(call.forms[count:], count), flows, strict=True)
            upstream = [
                made_up_inputs.ordinary(form, at) if is_used else None for (at, form), is_used in forms
            ]

            def both_passes(arrays: list[Any], upstream: list[Any]) -> Any:
                def forward(*varied: Any) -> Any:
                    given = dict(zip(wanted, varied, strict=True))
                    found = trees.arrays_in(
                        call.with_arguments(
                            self._function, *(given.get(at, x) for at, x in enumerate(arrays))
                        )
                    )
                    return [array for array, is_used in zip(found, flows, strict=True) if is_used], found

                _, pull, found = jax.vjp(forward, *(arrays[at] for at in wanted), has_aux=True)
                return found, pull([each for each in upstream if each is not None])

            (results, found), _ = staged.run_alone(
                functools.partial(alone.run_if_harmless, both_passes, [made, upstream])
            )
            gradients = dict(zip(wanted, found, strict=True))
            call.receive_backward(
                [*made, *results], upstream, list(map(gradients.get, range(count))), generated=True
            )

    def _sample(self, flow: Flow) -> None:
        """The gradients of the arguments are traced last, and by then the program has all that a check takes."""
        upstream, self._upstream = self._upstream, None
        if upstream is None or upstream.batches != flow.batches:
            return
        known = dict(zip(self._entered, flow.cotangents, strict=True))
        flowing = [
            *upstream.cotangents,
            *(None if aval.weak_type else known.get(at) for at, aval in enumerate(self._types)),
        ]
        present, count, results = (
            [each is not None for each in flowing],
            len(upstream.values),
            len(upstream.cotangents),
        )
        if not any(present[results:]):
            return

        def receive(values: list[Any]) -> None:
            rest = iter(values[count:])
            found = [np.asarray(next(rest)) if is_so else None for is_so in present]
            with self._call.counting_problems(is_backward=True):
                self._call.receive_backward(values[:count], found[:results], found[results:])

        with self._call.counting_problems(is_backward=True):
            self._call.refuse_beyond(staged.MOST_SENT_BYTES // 2)
            arrays = [*upstream.values, *(each for each in flowing if each is not None)]
            alone.sample_in_graph(
                self._site, arrays, functools.partial(self._is_due, ("compiled", *present)), receive
            )


def _is_traced_float(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) and bool(jax.numpy.issubdtype(array.dtype, np.floating))
