"""Ed25519 keys, in the PEM files that openssl reads and writes."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from gpuemu_core.sdk.basics import UsageError, read_text

K = TypeVar("K")

_MAX_BYTES = 1 << 20


def generate(path: Path) -> tuple[Path, str]:
    """Writes both files or neither. Returns the public key's path and fingerprint."""
    key, public = Ed25519PrivateKey.generate(), Path(f"{path}.pub")
    files = {
        path: (0o600, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())),
        public: (0o644, key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)),
    }
    with contextlib.ExitStack() as undo:
        for target, (mode, content) in files.items():
            try:
                with contextlib.suppress(FileExistsError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                # O_EXCL refuses links too, and the mode is set before a byte is there to read.
                with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    undo.callback(target.unlink)
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            except FileExistsError:
                raise UsageError(f"{target} exists already, and a key is never overwritten") from None
            except OSError as error:
                raise UsageError(f"cannot write {target}: {error.strerror}") from None
        undo.pop_all()
    return public, fingerprint(key.public_key())


def fingerprint(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def load_private(path: Path) -> Ed25519PrivateKey:
    text = _text(path)
    if b"PUBLIC KEY" in text or text.startswith(b"ssh-"):
        raise UsageError(f"{path} is a public key; signing takes the private one")
    load = serialization.load_ssh_private_key if b"OPENSSH" in text else serialization.load_pem_private_key
    return _parsed(path, lambda: load(text, None), Ed25519PrivateKey)  # type: ignore[type-abstract]


def load_public(path: Path) -> Ed25519PublicKey:
    text = _text(path)
    if b"PRIVATE KEY" in text:
        raise UsageError(f"{path} is a private key; verifying takes the public one, such as {path}.pub")
    load = (
        serialization.load_ssh_public_key if text.startswith(b"ssh-") else serialization.load_pem_public_key
    )
    return _parsed(path, lambda: load(text), Ed25519PublicKey)  # type: ignore[type-abstract]


def _text(path: Path) -> bytes:
    """Keys get pasted into mail and secret stores, which indent them and add empty lines."""
    lines = (line.strip() for line in read_text(path, _MAX_BYTES).split("\n"))
    return "".join(f"{line}\n" for line in lines if line).encode()


def _parsed(path: Path, load: Callable[[], object], wanted: type[K]) -> K:
    try:
        key = load()
    except TypeError:
        raise UsageError(f"{path} has a passphrase; decrypt it first, as with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, wanted):
        raise UsageError(f"{path} is not an Ed25519 key in PEM or OpenSSH form; `gpuemu keygen` makes one")
    return key
