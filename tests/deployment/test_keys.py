"""Whoever runs the server and the authority can neither obtain the key nor pass for a member."""

import json
import shutil

import pytest

import secure_fcil
from secure_fcil.deployment import credentials, key_file
from secure_fcil.deployment.agreement import Agreement
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.transport.certificates import Certificate
from tests.deployment.sites import Federation


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as made:
        yield made


def impostor(federation, name):
    """A site of the hub's own making, with a real certificate in a member's name."""
    path, fingerprint = secure_fcil.request(name, federation / "fake")
    (federation / "hub/private/members.json").unlink()
    others = {n: f for n, f in federation.fingerprints.items() if n != name}
    secure_fcil.add_client(others, federation / "hub")
    secure_fcil.provision([path], federation / "hub")
    shutil.copy(federation / "hub/federation.toml", federation / "fake")
    shutil.copytree(federation / "hub/public", federation / "fake/public")
    secure_fcil.add_client(others, federation / "fake")
    return fingerprint


def test_the_hub_holds_no_secret_of_a_client(federation):
    site = Site(federation / "ann")
    (key,) = key_file.unwrapped(site, Agreement.of(site).keys)
    held = b"".join(path.read_bytes() for path in (federation / "hub").rglob("*") if path.is_file())
    for secret in (
        key.secret,
        key.secret.hex().encode(),
        *(p.read_bytes() for p in site.folder.glob("private/*.key")),
    ):
        assert secret not in held
    assert key.id.hex().encode() in held
    assert {path.stat().st_mode & 0o777 for path in federation.root.glob("*/private/*")} == {0o600}


def test_a_key_is_not_wrapped_to_a_certificate_that_the_authority_swapped(federation):
    fingerprint = impostor(federation, "bob")
    shutil.copy(federation / "hub/public/clients.pem", federation / "ann/public")
    with pytest.raises(PrivacyError, match=r"not pinned the keys .* for 'bob'"):
        secure_fcil.keygen(federation / "ann")
    with pytest.raises(ConfigError, match="the certificate is not that site's"):
        secure_fcil.add_client({"bob": federation.fingerprints["bob"]}, federation / "ann")
    with pytest.raises(ConfigError, match="already a member, with other keys"):
        secure_fcil.add_client({"bob": fingerprint}, federation / "ann")


def test_a_key_that_the_authority_made_is_neither_used_nor_passed_on(federation):
    impostor(federation, "bob")
    (federation / "fake" / key_file.FILE).unlink()
    shutil.copy(secure_fcil.keygen(federation / "fake"), federation / "ann/public")
    with pytest.raises(PrivacyError, match="named 'bob' that this site has not pinned"):
        Agreement.of(Site(federation / "ann"))
    with pytest.raises(PrivacyError, match="made by no member"):
        secure_fcil.keygen(federation / "ann")


def test_a_changed_key_file_is_refused(federation):
    path = federation / "bob" / key_file.FILE
    fields = json.loads(path.read_text())
    del fields["recipients"]["cat"]
    path.write_text(json.dumps(fields))
    with pytest.raises(PrivacyError, match="changed after it was signed"):
        Agreement.of(Site(federation / "bob"))


def test_a_second_request_for_a_name_is_refused_until_the_first_is_revoked(federation):
    path, fingerprint = secure_fcil.request("bob", federation / "new")
    with pytest.raises(ConfigError, match="already a member"):
        secure_fcil.provision([path], federation / "hub")
    secure_fcil.revoke("bob", federation / "hub")
    with pytest.raises(ConfigError, match="were revoked"):
        secure_fcil.provision([federation / "bob/bob.request"], federation / "hub")
    assert secure_fcil.provision([path], federation / "hub") == federation.fingerprints | {"bob": fingerprint}
    assert Site(federation / "hub").settings()[1].members == ["ann", "bob", "cat"]


def test_renewal_keeps_fingerprints_and_the_server_gets_every_name(federation):
    before = (federation / "hub/public/clients.pem").read_bytes()
    renewed = secure_fcil.provision([], federation / "hub", names=["hub.example.org", "10.1.2.3", "::1"])
    assert renewed == federation.fingerprints
    assert before != (federation / "hub/public/clients.pem").read_bytes()
    server = Certificate.read(credentials.server_identity(Site(federation / "hub")).certificate)
    (names,) = (e.value for e in server.parsed.extensions if e.oid.dotted_string == "2.5.29.17")
    assert [str(name.value) for name in names] == ["127.0.0.1", "hub.example.org", "10.1.2.3", "::1"]


def test_names_stay_text(tmp_path):
    name = "../St. Mary's <b>=Charité"
    path, _ = secure_fcil.request(name, tmp_path / "site")
    assert path.parent == tmp_path / "site"
    with Federation(tmp_path, names=["ann"]) as federation:
        assert name in secure_fcil.provision([path], federation / "hub")
        assert Site(federation / "hub").settings()[1].clients == ["ann", name]
    with pytest.raises(ConfigError, match="cannot name a client"):
        secure_fcil.request("a\nb", tmp_path / "other")
