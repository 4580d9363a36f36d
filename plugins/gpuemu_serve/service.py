"""What each route does. An op is looked up by name among those fixed at start-up; nothing is imported."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.responses import Response

from gpuemu_core.sdk.basics import UsageError, unknown
from gpuemu_core.sdk.campaigns import (
    ExternalOp,
    arrays,
    dumps,
    external_op,
    failures,
    judging,
    load_op,
    tasks,
    tensors,
)
from gpuemu_core.sdk.kernels import (
    LEADING,
    Case,
    Op,
    Options,
    all_ops,
    bind_sizes,
    find_op,
    format_seed,
    parse_seed,
    resolve_op,
)
from gpuemu_serve import collecting
from gpuemu_serve.config import Limits
from gpuemu_serve.messages import BYTES, Ask, as_json
from gpuemu_serve.metrics import Metrics
from gpuemu_serve.vault import Vault

MAX_LISTED = 1000
# The parameters that, with a seed, fix a case's inputs.
SHAPING = ("op", "dim", "without", "vary")
_BODY = "the request's body"


@dataclass(frozen=True)
class Service:
    own_ops: Mapping[str, Op]
    vault: Vault
    limits: Limits
    metrics: Metrics


def load_ops(spellings: Sequence[str]) -> dict[str, Op]:
    """The only place where the server imports anything that has a user's name on it."""
    ops: dict[str, Op] = {}
    for op in map(load_op, spellings):
        if ops.setdefault(op.name, op) is not op:
            raise UsageError(f"two ops are called {op.name!r}; give one another name=")
        external_op.prepare(op, Options())  # Its framework loads now, and a doubt about it stops the start.
    return ops


def health(service: Service, ask: Ask) -> Response:
    return as_json({"ok": True})


def metrics(service: Service, ask: Ask) -> Response:
    return service.metrics.reply(service.vault.used)


def list_ops(service: Service, ask: Ask) -> Response:
    ops = {**all_ops(), **service.own_ops}
    return as_json(
        {"ops": [{"name": n, "signature": op.signature, "dtypes": op.dtypes} for n, op in ops.items()]}
    )


def list_cases(service: Service, ask: Ask) -> Response:
    drawing = {"iterations": ask.number("iterations", int), "seed": ask.one("seed")}
    external = _external(service, ask, **drawing, strategy=list(ask.all("strategy")) or None)
    if external.options.iterations > MAX_LISTED:
        raise UsageError(f"iterations may be at most {MAX_LISTED}; ask again with another seed for more")
    shaping = [(name, value) for name in SHAPING for value in ask.all(name)]
    listed = []
    for seed in map(format_seed, tasks.seeds_of(external)):
        query = urlencode([*shaping, ("seed", seed)])
        listed.append({"seed": seed, "inputs": f"/v1/inputs?{query}", "check": f"/v1/check?{query}"})
    return as_json({"op": external.op.spelling, "signature": external.op.signature, "cases": listed})


def give_inputs(service: Service, ask: Ask) -> Response:
    external = _external(service, ask)
    case = _case(service, external, _required(ask, "seed"))
    facts = tasks.task_of(external, case).facts(external.op)
    return Response(tensors.encode(tasks.arrays_of(case.inputs), facts), media_type=BYTES)


def check(service: Service, ask: Ask) -> Response:
    strictness = {"atol": ask.number("atol", float), "rtol": ask.number("rtol", float)}
    external = _external(service, ask, iterations=1, precision=ask.one("precision"), **strictness)
    header = external.header(ask.one("kernel"), ask.one("ran_on"))
    sent = arrays.decode(ask.body, _BODY, service.limits.body)
    given = failures.with_prefix(sent, failures.INPUT)
    if (seed := ask.one("seed")) is not None and not given and not ask.all("scalar"):
        case = _case(service, external, seed)
        outputs = judging.ordered_outputs(external.op, sent, _BODY)
        judged = judging.judge_task(external, tasks.task_of(external, case), case.inputs, outputs)
    elif seed is None and given and len(ask.all("dtype")) <= 1:
        produced = {name: values for name, values in sent.items() if not name.startswith(failures.INPUT)}
        inputs, outputs = dumps.gather(external, given, dumps.parse_scalars(ask.all("scalar")), produced)
        _refuse_oversize(service, external.op, bind_sizes(external.op, inputs), inputs)
        judged = dumps.judge_dump(external, inputs, outputs)
    else:
        raise UsageError(
            "give either the case's seed, or your own inputs in the body as input.NAME with at most one dtype"
        )
    result = judged.case.to_json()
    if judged.case.status == "fail":
        record = failures.Record(header, judged.case, judged.recipe, origin=judging.ORIGIN)
        try:
            result = _summary(service.vault.put(record, judged.arrays)[0])
        except HTTPException as refusal:
            problem = f"{refusal.detail}. The output is wrong: {judged.case.message}"
            raise HTTPException(refusal.status_code, problem) from None
    service.metrics.checks.labels(external.op.name, judged.case.status).inc()
    return as_json({"ok": judged.case.status == "pass", **header.to_json(), **result})


def collect(service: Service, ask: Ask) -> Response:
    record, is_new = service.vault.put(*collecting.receive(ask.body))
    service.metrics.collected.inc(is_new)
    return as_json({"id": _summary(record)["id"], "new": is_new}, 201 if is_new else 200)


def list_failures(service: Service, ask: Ask) -> Response:
    """In the order of their ids, so that a page costs its own records only."""
    limit = ask.number("limit", int)
    if limit is not None and not 0 < limit <= MAX_LISTED:
        raise UsageError(f"limit must be from 1 to {MAX_LISTED}")
    paths = service.vault.store.paths()
    later = [path for path in paths if path.stem > (ask.one("after") or "")]
    page, listed, unreadable = later[: limit or 100], [], []
    for path in page:
        try:
            listed.append(_summary(failures.read_record(path)))
        except UsageError:
            unreadable.append(path.stem)
    following = page[-1].stem if len(later) > len(page) else None
    return as_json({"total": len(paths), "failures": listed, "unreadable": unreadable, "after": following})


def give_failure(service: Service, ask: Ask) -> Response:
    path = service.vault.path_of(_required(ask, "id"))
    naming = {"Content-Disposition": f'attachment; filename="{path.name}"'}
    return Response(arrays.read_bytes(path), media_type=BYTES, headers=naming)


def _summary(record: failures.Record) -> dict[str, Any]:
    assert record.path is not None
    where = {"id": record.path.stem, "stored": f"/v1/failures/{record.path.name}", "origin": record.origin}
    when = {"created": record.created} if record.created else {}
    return {**record.header.to_json(), **record.case.to_json(), **where, **when}


def _required(ask: Ask, name: str) -> str:
    if not (value := ask.one(name)):
        raise UsageError(f"the parameter {name} is required")
    return value


def _external(service: Service, ask: Ask, **more: Any) -> ExternalOp:
    spelling = _required(ask, "op")
    name = spelling.partition("(")[0].strip()
    if name in service.own_ops and name != spelling:
        raise UsageError(f"{name} is one of the server's own ops, which take no conventions")
    if name not in service.own_ops and find_op(name) is None:
        problem = unknown("op", name[:100], [*all_ops(), *service.own_ops])
        raise HTTPException(404, f"{problem} (the operator adds ops with `gpuemu serve --op`)")
    options = Options.parse(
        {"dtypes": list(ask.all("dtype")) or None, "dims": ask.all("dim") or None, **more}
    )
    op = service.own_ops.get(name) or resolve_op(spelling)
    return external_op.prepare(op, options, without=ask.all("without"), vary=ask.all("vary"))


def _case(service: Service, external: ExternalOp, seed: str) -> Case:
    case = tasks.case_of(external, parse_seed(seed))
    _refuse_oversize(service, external.op, case.sizes, external.op.overrides)
    return case


def _refuse_oversize(service: Service, op: Op, sizes: Mapping[str, int], scalars: Mapping[str, Any]) -> None:
    """A few bytes can describe much work: an outer product, or a long axis beside an empty one."""
    padded = {**op.smallest, **{name: max(size, 1) for name, size in sizes.items()}}
    batch = math.prod(size for name, size in padded.items() if name.startswith(LEADING))
    counts = [abs(value) for value in scalars.values() if type(value) is int]
    needed = max(op.elements(padded), batch * int(op.cost(padded)) if op.cost else 0, *counts)
    if needed > (limit := service.limits.elements):
        raise HTTPException(
            413,
            f"this case takes {needed:,} elements, over the limit of {limit:,} (--max-elements)",
        )
