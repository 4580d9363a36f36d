import base64
import gzip
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gpuemu_core.ci.model import read_run
from gpuemu_report import keys, signatures
from tests.ci.support import GOOD, SAMPLE, hostile_run, run_shell, shell_examples

DATA = Path(__file__).parent / "data"


@pytest.fixture
def report(project, cli):
    assert cli("keygen", "vendor.key")[0] == 0
    assert cli("merge", SAMPLE, "--report", "report.html", "--sign", "vendor.key")[0] == 1
    return Path("report.html")


@pytest.fixture
def verify(cli):
    return lambda *more, key="vendor.key.pub": cli("verify", "report.html", "--key", key, *more)


def with_openssl():
    (script,) = [each for each in shell_examples("report.md") if "pkeyutl" in each]
    return run_shell(script).returncode


def test_verify_shows_the_verdict_beside_the_signature(report, verify):
    status, out, _ = verify()
    assert status == 0 and "Signature: valid" in out and "Verdict:   FAIL: 1 failed" in out
    assert "FAIL k.py:tail" in out
    found = json.loads(verify("--json")[1])
    assert (found["valid"], found["ok"], found["status"]) == (True, False, "fail")
    assert verify("--require-pass")[0] == 1 and with_openssl() == 0


def test_a_passing_shard_is_not_a_passing_run(report, verify):
    run = read_run(SAMPLE)
    for shard, status in (((1, 1), 0), ((1, 2), 3)):
        part = replace(run, entries=run.by_urgency[-1:], shard=shard)
        report.write_bytes(signatures.sign(b"page\n", part, keys.load_private(Path("vendor.key"))))
        assert verify("--require-pass")[0] == status


def test_no_byte_can_change_be_dropped_or_be_added():
    key = Ed25519PrivateKey.from_private_bytes(bytes(32))
    signed = signatures.sign(b"<p>FAIL</p>\n", replace(read_run(SAMPLE), entries=[]), key)
    assert signatures.verify(signed, key.public_key())["status"] == "inconclusive"
    for at, byte in enumerate(signed):
        for instead in (b"", bytes([byte ^ 1]), bytes([byte, 32])):
            with pytest.raises(signatures.NotAuthentic):
                signatures.verify(signed[:at] + instead + signed[at + 1 :], key.public_key())


def forged_statement(content):
    payload = json.loads(content.rpartition(b"<!-- dsse ")[2][:-5])["payload"].encode()
    return content.replace(payload, base64.b64encode(base64.b64decode(payload).replace(b'"fail"', b'"pass"')))


CHANGES = {
    "the visible verdict": (lambda c: c.replace(b">FAIL<", b">PASS<"), "page was changed"),
    "the style": (lambda c: c.replace(b"<style>", b"<style>.fail{display:none}"), "page was changed"),
    "the data": (lambda c: c.replace(b'"status":"fail"', b'"status":"pass"'), "page was changed"),
    "the statement": (forged_statement, "statement was changed"),
    "an addition": (lambda c: c + b"<h1>PASS</h1>", "something follows"),
    "markup in the envelope": (
        lambda c: c.replace(b'"keyid"', b'"x":"--><h1>PASS","keyid"'),
        "line was changed",
    ),
    "a second signature line": (lambda c: c + c.splitlines(True)[-1], "page was changed"),
    "no signature": (lambda c: c.rpartition(b"<!-- dsse ")[0], "no signature"),
    "a cut": (lambda c: c[:-40], "damaged"),
    "line endings": (lambda c: c.replace(b"\n", b"\r\n"), "line endings"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_gpuemu_and_openssl_both_refuse_a_changed_report(report, verify, change):
    edit, words = CHANGES[change]
    report.write_bytes(edit(report.read_bytes()))
    status, out, _ = verify()
    assert status == 1 and "INVALID" in out and words in out and "1 failed" not in out
    assert with_openssl() != 0


def test_only_the_verifiers_key_counts(report, verify, cli):
    cli("keygen", "forger")
    cli("merge", SAMPLE, "--report", report, "--sign", "forger")
    status, out, _ = verify()
    assert status == 1 and "this key did not sign it" in out and with_openssl() != 0
    assert cli("verify", report)[0] == 2


def test_the_envelope_is_dsse_round_an_in_toto_statement(report):
    encoded = signatures.encode_for_signing("http://example.com/HelloWorld", b"hello world")
    assert encoded == b"DSSEv1 29 http://example.com/HelloWorld 11 hello world"  # The specification's vector.
    envelope = json.loads(report.read_bytes().splitlines()[-1][10:-4])
    assert list(envelope) == ["payload", "payloadType", "signatures"]
    assert list(json.loads(base64.b64decode(envelope["payload"]))) == [
        "_type",
        "subject",
        "predicateType",
        "predicate",
    ]


def test_a_report_of_format_1_verifies_and_a_newer_one_is_refused(report, verify, cli, monkeypatch):
    Path("old.html").write_bytes(gzip.decompress((DATA / "report-format-1.html.gz").read_bytes()))
    status, out, _ = cli("verify", "old.html", "--key", DATA / "report-format-1.pub")
    assert status == 0 and "FAIL k.py:tail" in out
    for kind, expected in (("urn:gpuemu:kernel-correctness:v2", 2), ("urn:other", 1)):
        with monkeypatch.context() as patch:
            patch.setattr(signatures, "PREDICATE_TYPE", kind)
            cli("merge", SAMPLE, "--report", report, "--sign", "vendor.key")
        assert verify()[0] == expected


def test_hostile_names_cannot_forge_a_line_of_verify(report, verify):
    report.write_bytes(signatures.sign(b"page\n", hostile_run(), keys.load_private(Path("vendor.key"))))
    status, out, _ = verify()
    assert status == 0 and len(out.splitlines()) == 8 and "\x1b" not in out


def test_keygen_keeps_the_key_private_and_overwrites_nothing(project, cli):
    mask = os.umask(0)
    try:
        assert cli("keygen", "keys/a.key")[0] == 0
    finally:
        os.umask(mask)
    before = Path("keys/a.key").read_bytes()
    assert Path("keys/a.key").stat().st_mode & 0o777 == 0o600
    Path("keys/b.pub").write_text("mine")
    Path("keys/link").symlink_to("elsewhere")
    for path in ("keys/a.key", "keys/b", "keys/link", "keys", "keys/a.key/inside"):
        assert cli("keygen", path)[0] == 2
    assert sorted(os.listdir("keys")) == ["a.key", "a.key.pub", "b.pub", "link"]
    assert cli("merge", SAMPLE, "--report", "keys/a.key", "--sign", "keys/a.key")[0] == 2
    assert Path("keys/a.key").read_bytes() == before and Path("keys/b.pub").read_text() == "mine"


def test_keys_from_other_tools_and_as_people_paste_them(report, verify, cli):
    pasted = "\n" + "".join(f"  {line} \n" for line in Path("vendor.key.pub").read_text().splitlines())
    Path("pasted").write_text(pasted, "utf-8-sig", newline="\r\n")
    assert verify(key="pasted")[0] == 0
    run_shell("openssl genpkey -algorithm ed25519 -out ssl; openssl pkey -in ssl -pubout -out ssl.pub")
    key = Ed25519PrivateKey.generate()
    encoding, form = serialization.Encoding, serialization.PrivateFormat.OpenSSH
    Path("ssh").write_bytes(key.private_bytes(encoding.PEM, form, serialization.NoEncryption()))
    Path("ssh.pub").write_bytes(
        key.public_key().public_bytes(encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    )
    for name in ("ssl", "ssh"):
        cli("merge", SAMPLE, "--report", report, "--sign", name)
        assert verify(key=f"{name}.pub")[0] == 0


def test_wrong_keys_are_named(report, verify, cli):
    run_shell("openssl genpkey -algorithm ed448 -out other")
    run_shell("openssl pkey -in vendor.key -aes128 -passout pass:abcd -out locked")
    for name, words in (
        ("vendor.key.pub", "is a public key"),
        ("other", "not an Ed25519"),
        ("locked", "passphrase"),
    ):
        status, _, err = cli("merge", SAMPLE, "--report", report, "--sign", name)
        assert status == 2 and words in err
    for name, words in (
        ("vendor.key", "is a private key"),
        ("report.html", "not an Ed25519"),
        ("gone", "cannot read"),
    ):
        status, _, err = verify(key=name)
        assert status == 2 and words in err


def test_the_shell_examples_in_the_docs(project):
    project.kernels(good=GOOD)
    done = run_shell("\n".join(shell_examples("report.md")))
    assert done.returncode == 0 and "Verdict:   PASS" in done.stdout, done.stderr
    assert "Signature Verified Successfully" in done.stdout
