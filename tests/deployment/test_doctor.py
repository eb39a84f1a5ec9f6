"""Each fault fails its own check, and no other."""

import datetime
import shutil
import socket

import numpy as np
import pytest

import secure_fcil
from secure_fcil.deployment import doctor
from secure_fcil.transport import certificates
from tests.deployment.sites import HOST, Federation, free_port


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("doctor")) as federation:
        federation.start("hub").seen("hub", "listening")
        yield federation


@pytest.fixture
def site(running, tmp_path):
    return shutil.copytree(running / "ann", tmp_path / "copy")


def failure(site, **overrides):
    findings = secure_fcil.doctor(site, overrides={k.replace("__", "."): v for k, v in overrides.items()})
    (failed,) = (finding for finding in findings if finding.ok is False)
    return f"{failed.check}: {failed.detail}"


def test_all_is_well_and_the_server_is_not_disturbed(running, site):
    for folder in (site, running / "hub"):
        assert all(finding.ok for finding in secure_fcil.doctor(folder))
    assert "Skipped 40: the class '5' is not in data.classes" in secure_fcil.doctor(site)[4].detail
    assert running.standings()["ann"]["state"] == "has not connected"


def test_dns(site, monkeypatch):
    def unknown(*arguments, **options):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert failure(site, deployment__address="hub.invalid:8443").startswith("DNS: The name 'hub.invalid'")


def test_port(site):
    assert failure(site, deployment__address=f"{HOST}:{free_port()}").startswith("port: Nothing listens")


def test_wrong_name(running, site):
    found = failure(site, deployment__address=f"localhost:{running.port}")
    assert found.startswith("server certificate: ")
    assert "provision --name localhost" in found


def test_wrong_authority(running, tmp_path):
    with Federation(tmp_path) as other:
        found = failure(other / "ann", deployment__address=running.address)
        assert found.startswith("server certificate: The server's certificate comes from another authority")
        shutil.copy(running / "hub/public/authority.pem", other / "ann/public")
        found = failure(other / "ann", deployment__address=running.address)
        assert found.startswith("own certificate: The certificate of 'ann' comes from another authority")


def test_expiry(tmp_path, monkeypatch):
    with Federation(tmp_path) as federation:
        monkeypatch.setattr(certificates, "LIFETIME", -datetime.timedelta(minutes=5))
        secure_fcil.provision([], federation / "hub")
        federation.start("hub", before=ignore_own_expiry).seen("hub", "listening")
        assert "server certificate: The server's certificate has expired" in failure(federation / "ann")
        shutil.copy(federation / "hub/public/clients.pem", federation / "ann/public")
        assert "own certificate: The certificate of 'ann' expired on" in failure(federation / "ann")


def ignore_own_expiry():
    """As for a server that was started before its certificate ran out."""
    from secure_fcil.deployment import credentials

    credentials._check_dates = lambda *arguments: None


def test_version(site, monkeypatch):
    monkeypatch.setattr(doctor, "PROTOCOL", 2)
    assert failure(site).endswith("and the server version 1. Upgrade secure-fcil on the server.")


def test_key_mismatch(site):
    secure_fcil.keygen(site)
    assert failure(site).startswith("agreement: The client's key")


def test_other_settings(site):
    assert "agreement: The client and the server disagree on: seed" in failure(site, seed=1)


def test_bad_data(site):
    np.savez(site / "data.npz", x=np.zeros((4, 5)), y=np.arange(4))
    assert "data: " in failure(site)
    assert "shape (5,), but those of the federation's data have shape (12,)" in failure(site)


def test_lost_ledger(site):
    (site / "state/client.sqlite").unlink()
    assert failure(site).startswith("stored state: The ledger")


def test_a_server_need_not_reach_its_own_public_address(running):
    findings = secure_fcil.doctor(running / "hub", overrides={"deployment.address": f"{HOST}:{free_port()}"})
    assert all(finding.ok for finding in findings)


def test_a_command_at_the_wrong_site_says_so_and_changes_nothing(running, site):
    before = (site / "federation.toml").read_text()
    for command, message in [
        (lambda: secure_fcil.client(running / "hub"), "is the server's site"),
        (lambda: secure_fcil.keygen(running / "hub"), "is the server's site"),
        (lambda: secure_fcil.server(site), "is a client's site"),
        (lambda: secure_fcil.provision([], site, names=["b.example"]), "where it first ran"),
        (lambda: secure_fcil.revoke("ann", site), "This is the site of 'ann'"),
        (lambda: secure_fcil.provision([], running / "hub", names=["b.example:8443"]), "without a port"),
    ]:
        with pytest.raises(secure_fcil.SecureFcilError, match=message):
            command()
    assert (site / "federation.toml").read_text() == before
