"""A signed report is its page and one more line: a comment with a DSSE envelope round an in-toto statement.

The statement's subject is every byte before that line. The line itself has one valid spelling, so that
nothing can be added to it for a browser to show.
"""

from __future__ import annotations

import base64
import hashlib
import json
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from gpuemu_core.sdk.basics import UsageError
from gpuemu_core.sdk.campaigns import Run
from gpuemu_report.keys import fingerprint

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:gpuemu:kernel-correctness:v1"
_OPENING, _CLOSING = b"<!-- dsse ", b" -->\n"


class NotAuthentic(Exception):
    pass


def sign(page: bytes, run: Run, key: Ed25519PrivateKey) -> bytes:
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": "page", "digest": {"sha256": hashlib.sha256(page).hexdigest()}}],
        "predicateType": PREDICATE_TYPE,
        "predicate": _predicate(run),
    }
    payload = _compact(statement)
    return page + _last_line(payload, key.sign(encode_for_signing(PAYLOAD_TYPE, payload)), key.public_key())


def verify(report: bytes, key: Ed25519PublicKey) -> dict[str, Any]:
    """What the signer stated about the run. None of it is read before the signature has been checked."""
    page, opening, rest = report.rpartition(_OPENING)
    if not opening:
        raise NotAuthentic("the file has no signature: it was not signed, or its end was cut off")
    try:
        envelope = json.loads(rest.partition(_CLOSING.rstrip())[0])
        (entry,) = envelope["signatures"]
        payload, signature = (
            base64.b64decode(text, validate=True) for text in (envelope["payload"], entry["sig"])
        )
        claimed = entry["keyid"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise NotAuthentic("its signature line is damaged") from None
    try:
        key.verify(signature, encode_for_signing(PAYLOAD_TYPE, payload))
    except InvalidSignature:
        why = (
            "the signed statement was changed" if claimed == fingerprint(key) else "this key did not sign it"
        )
        raise NotAuthentic(why) from None

    hint = "; its line endings were converted, so get it again as a binary file" * (b"\r\n" in page)
    statement = _statement(payload)
    if statement["subject"][0]["digest"]["sha256"] != hashlib.sha256(page).hexdigest():
        raise NotAuthentic(f"the page was changed after it was signed{hint}")
    if opening + rest != _last_line(payload, signature, key):
        raise NotAuthentic("its signature line was changed, or something follows it")
    return dict(statement["predicate"])


def encode_for_signing(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _statement(payload: bytes) -> dict[str, Any]:
    """The same key may sign other things than our reports."""
    try:
        statement = dict(json.loads(payload))
    except (ValueError, TypeError):
        statement = {}
    kind = str(statement.get("predicateType"))
    if kind != PREDICATE_TYPE and kind.startswith(PREDICATE_TYPE.rstrip("0123456789")):
        raise UsageError(f"the report is a {kind}; this gpuemu reads {PREDICATE_TYPE}, so upgrade it")
    if (statement.get("_type"), kind) != (STATEMENT_TYPE, PREDICATE_TYPE):
        raise NotAuthentic("what this key signed is not a gpuemu report")
    return statement


def _predicate(run: Run) -> dict[str, Any]:
    names = (
        "project",
        "commit",
        "created",
        "seed",
        "shard",
        "status",
        "verdict",
        "tally",
        "counts",
        "objections",
        "command",
    )
    return {
        **{name: getattr(run, name) for name in names},
        "devices": sorted({entry.header.place for entry in run.entries if entry.header}),
        "entries": [
            {
                "id": entry.id,
                "status": entry.status,
                "device": entry.header and entry.header.place,
                "source_hash": entry.header and entry.header.source_hash,
            }
            for entry in run.by_urgency
        ],
    }


def _last_line(payload: bytes, signature: bytes, key: Ed25519PublicKey) -> bytes:
    envelope = {
        "payload": base64.b64encode(payload).decode(),
        "payloadType": PAYLOAD_TYPE,
        "signatures": [{"keyid": fingerprint(key), "sig": base64.b64encode(signature).decode()}],
    }
    return _OPENING + _compact(envelope) + _CLOSING


def _compact(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()
