"""The table of routes, from which both the server and its OpenAPI description are made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from starlette.responses import Response

from gpuemu_serve import service
from gpuemu_serve.messages import BYTES, JSON, Ask


@dataclass(frozen=True)
class Parameter:
    meaning: str
    type: str = "string"
    repeats: bool = False


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[service.Service, Ask], Response]
    summary: str
    returns: str
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    body: str | None = None
    media_type: str = JSON
    public: bool = False  # needs no token
    instant: bool = False  # answered even while every job is busy


_SHAPING = {
    "op": Parameter("A name from /v1/ops, with conventions if wanted: rmsnorm(eps=1e-5)."),
    "dim": Parameter("The sizes of a dimension: H=64,128 or H=32..4096:32.", repeats=True),
    "without": Parameter("An optional array to leave out.", repeats=True),
    "vary": Parameter("An optional scalar to draw, instead of keeping its default.", repeats=True),
}
_SEED = Parameter("A case's seed, from /v1/cases or from case.txt.")

ROUTES = (
    Route(
        "GET", "/healthz", service.health, "Whether the server is up", "ok: true.", public=True, instant=True
    ),
    Route(
        "GET",
        "/metrics",
        service.metrics,
        "Metrics",
        "Prometheus text.",
        media_type="text/plain",
        instant=True,
    ),
    Route("GET", "/v1/ops", service.list_ops, "List the ops", "ops: each one's name, signature and dtypes."),
    Route(
        "GET",
        "/v1/cases",
        service.list_cases,
        "List cases, as `gpuemu cases` draws them",
        "cases: each one's seed, the path of its inputs, and the path to post its outputs to.",
        {
            **_SHAPING,
            "iterations": Parameter(f"How many, up to {service.MAX_LISTED}. Default 100.", "integer"),
            "seed": Parameter("The seed of the whole list. Default 0."),
            "dtype": Parameter("Only these dtypes.", repeats=True),
            "strategy": Parameter("As for `gpuemu fuzz`.", repeats=True),
        },
        required=("op",),
    ),
    Route(
        "GET",
        "/v1/inputs",
        service.give_inputs,
        "Download a case's inputs",
        "A safetensors file. Its metadata gives sizes, scalars, and the outputs' shapes and dtypes.",
        {**_SHAPING, "seed": _SEED},
        required=("op", "seed"),
        media_type=BYTES,
    ),
    Route(
        "POST",
        "/v1/check",
        service.check,
        "Judge a kernel's outputs",
        "The verdict: ok is true only if status is pass. A failure has its kind, its message, and in stored "
        "the path of its record, which is on disk before the reply is sent.",
        {
            **_SHAPING,
            "seed": _SEED,
            "scalar": Parameter("With your own inputs: a scalar argument, as name=value.", repeats=True),
            "dtype": Parameter("With your own inputs: their dtype, if the file cannot say."),
            "kernel": Parameter("What to call the kernel."),
            "ran_on": Parameter("The device, for the record."),
            "precision": Parameter("What the kernel computes in, such as tf32."),
            "atol": Parameter("A fixed tolerance instead of the budget.", "number"),
            "rtol": Parameter("A fixed tolerance instead of the budget.", "number"),
        },
        required=("op",),
        body="The outputs as safetensors, .npz or .npy. Without a seed, also the inputs, named input.NAME.",
    ),
    Route(
        "POST",
        "/v1/failures",
        service.collect,
        "Hand in a failure",
        "Its id, once it is on disk: with 201 if it is new, and 200 if it was there already.",
        body="A file from a failure store.",
    ),
    Route(
        "GET",
        "/v1/failures",
        service.list_failures,
        "List the stored failures",
        "failures: one page of them. after: what to pass for the next page, or null.",
        {
            "limit": Parameter(f"Up to {service.MAX_LISTED}. Default 100.", "integer"),
            "after": Parameter("Start after this id."),
        },
    ),
    Route(
        "GET",
        "/v1/failures/{id}",
        service.give_failure,
        "Download a failure",
        "Its file, for `gpuemu reproduce FILE`.",
        {"id": Parameter("From the list, with or without .safetensors.")},
        required=("id",),
        media_type=BYTES,
    ),
)
