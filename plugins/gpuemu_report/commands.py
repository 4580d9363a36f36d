"""`gpuemu keygen` and `gpuemu verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gpuemu_core.sdk.basics import EXIT_FAULT, EXIT_PASSED, EXIT_UNJUDGED, read_bytes, require_extra
from gpuemu_core.sdk.commands import Json, emit

_FORMAT = 1
_LISTED = 20
_COVERS = {
    "fuzz": "one kernel, not the whole project",
    "judge": "generated candidates, not the project's kernels",
}
_MAX_REPORT_BYTES = 512 << 20


def keygen(
    path: Annotated[Path, typer.Argument(help="The private key to write. The public one is PATH.pub.")],
    as_json: Json = False,
) -> None:
    """Make an Ed25519 key pair for signing reports. Overwrites nothing."""
    require_extra("report", "cryptography")
    from gpuemu_report import keys

    public, fingerprint = keys.generate(path)
    text = f"private key: {path} (keep it secret)\npublic key:  {public}\nfingerprint: {fingerprint}"
    emit(text, {"format": _FORMAT, "private": str(path), "public": str(public), "key": fingerprint}, as_json)


def verify(
    file: Annotated[Path, typer.Argument(help="A signed report.")],
    key: Annotated[Path, typer.Option(metavar="PUBLIC", help="The signer's public key.")],
    require_pass: Annotated[
        bool, typer.Option("--require-pass", help="Exit 0 only if the verdict is a pass of a whole run.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check a report's signature offline, and show its verdict."""
    require_extra("report", "cryptography")
    from gpuemu_core.sdk.campaigns import LABELS, inert
    from gpuemu_report import keys, signatures

    public = keys.load_public(key)
    data = {"format": _FORMAT, "key": keys.fingerprint(public)}
    try:
        found = signatures.verify(read_bytes(file, _MAX_REPORT_BYTES), public)
    except signatures.NotAuthentic as error:
        text = f"Signature: INVALID: {error}\nVerdict:   none; nothing in this file can be trusted"
        emit(text, {**data, "valid": False, "ok": False, "status": None, "message": str(error)}, as_json)
        raise typer.Exit(EXIT_FAULT) from None

    others = [entry for entry in found["entries"] if entry["status"] != "pass"]
    lines = [
        f"Signature: valid, by key {data['key']}",
        f"Project:   {', '.join(filter(None, [found['project'], found['commit'], found['created']]))}",
        *(f"Covers:    {covers}" for covers in filter(None, [_COVERS.get(found.get("command", "ci"))])),
        f"Ran on:    {', '.join(found['devices']) or 'nothing'}",
        f"Verdict:   {found['verdict']}: {found['tally']}",
        *(f"  problem: {objection}" for objection in found["objections"]),
        *(f"  {LABELS[entry['status']]} {entry['id']}" for entry in others[:_LISTED]),
        *([f"  ... and {len(others) - _LISTED} more"] if len(others) > _LISTED else []),
    ]
    is_pass = found["status"] == "pass" and found["shard"][1] == 1
    emit("\n".join(map(inert, lines)), {**data, "valid": True, "ok": is_pass, **found}, as_json)
    unmet = EXIT_FAULT if found["status"] == "fail" else EXIT_UNJUDGED
    raise typer.Exit(unmet if require_pass and not is_pass else EXIT_PASSED)
