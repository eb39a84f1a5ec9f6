"""Full disks, damaged and lost files, encryption at rest, and the server's memory."""

import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import secure_fcil
from secure_fcil.deployment.models import own_store
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.transport.codec import from_blocks
from tests.deployment.sites import Federation, hang_in_second, until
from tests.support import assert_same, blobs


def cramp(limit):
    """Writes past `limit` bytes fail, as on a full disk. One ciphertext must still fit, in memory."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def halfway(root):
    """Stopped with the first of two tasks stored."""
    federation = Federation(root, names=["ann"])
    federation.start("hub").start("ann", before=partial(hang_in_second, "_contribute")).seen(
        "ann", "task done"
    )
    for name in ("ann", "hub"):
        federation.kill(name)
    return federation


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("unbroken"), names=["ann"]) as federation:
        return federation.start().finish().model()


@pytest.mark.parametrize(("name", "message"), [("hub", "cannot be written"), ("ann", "Free the disk")])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(name, message, unbroken, tmp_path):
    with halfway(tmp_path) as federation:
        federation.start("ann" if name == "hub" else "hub").start(name, before=partial(cramp, 140_000))
        assert federation.exit_code(name) == 2
        assert message in federation.seen(name, "error")["reason"]
        assert_same(federation.start(name).finish().model(), unbroken)


@pytest.mark.parametrize("name", ["hub", "ann"])
def test_a_damaged_checkpoint_names_the_copy_that_repairs_it(name, unbroken, tmp_path):
    with halfway(tmp_path) as federation:
        (latest,) = (federation / name).glob("state/*/latest.state")
        latest.write_bytes(latest.read_bytes()[:-9] + b"different")
        assert federation.start(name).exit_code(name) == 2
        mirror = latest.with_name("mirror.state")
        assert f"damaged. Copy {mirror} over it" in federation.seen(name, "error")["reason"]
        shutil.copy(mirror, latest)
        assert_same(federation.start().finish().model(), unbroken)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:9000])])
def test_a_lost_or_damaged_ledger_is_never_replaced(damage, tmp_path):
    with halfway(tmp_path) as federation:
        damage(federation / "ann/state/client.sqlite")
        secure_fcil.request("ann", federation / "ann")
        assert federation.start("ann").exit_code("ann") == 2
        assert "does not go on without it" in federation.seen("ann", "error")["reason"]


def test_settings_cannot_change_under_a_federation_that_has_begun(tmp_path):
    with halfway(tmp_path) as federation:
        for name in ("hub", "ann"):
            federation.set(name, method__ridge=5.0)
        for call in (secure_fcil.server, secure_fcil.client, partial(secure_fcil.export, out=tmp_path / "m")):
            with pytest.raises(ConfigError, match="began under other settings for: method"):
                call(federation / ("hub" if call is secure_fcil.server else "ann"))


def test_a_total_keeps_its_contributors_and_bytes_when_the_server_restarts(tmp_path):
    with Federation(tmp_path, deployment__quorum=2, deployment__deadline=0.05) as federation:
        federation.start("hub").start("ann", "bob", before=partial(hang_in_second, "_aggregate"))
        federation.seen("hub", "total sent", 2)
        for name in ("hub", "ann", "bob"):
            federation.kill(name)
        federation.start("hub", "cat").finish("cat")
        assert federation.seen("hub", "exchange done", 2)["absent"] == ["cat"]
        assert not federation.events("cat", "uploaded")


def test_a_server_from_a_backup_gets_no_second_total_decrypted(tmp_path):
    with Federation(tmp_path, names=["ann"]) as federation:
        federation.start().finish()
        shutil.copytree(federation / "hub/state", tmp_path / "backup")
        for name in ("hub", "ann"):
            secure_fcil.add_task(["4"], federation / name)
        federation.start().finish()
        for name in ("hub", "ann"):
            secure_fcil.add_task(["5"], federation / name)
        shutil.copytree(tmp_path / "backup", federation / "hub/state", dirs_exist_ok=True)
        sent = (federation / "ann/sent").read_text()
        assert federation.start().exit_code("ann") == 2
        assert "It has lost its checkpoints" in federation.seen("ann", "error")["reason"]
        assert (federation / "ann/sent").read_text() == sent


def test_exemplars_are_encrypted_at_rest_and_no_sample_is_kept_unasked(tmp_path):
    with Federation(tmp_path, "hr", names=["ann"]) as federation:
        federation.start().finish()
        with own_store(Site(federation / "ann"), federation.run) as store:
            codes = from_blocks(store.local_before(99))["codes"].numpy()
            assert not store.specimen_bytes(before=99)
        stored = b"".join(
            path.read_bytes() for path in (federation / "ann/state").rglob("*") if path.is_file()
        )
        assert len(codes) > 50
        assert not any(code.tobytes() in stored for code in codes)
        with pytest.raises(DataError, match="attack_sample_bytes"):
            secure_fcil.attack(federation / "ann")


def test_a_client_that_asked_for_a_sample_attacks_its_own_releases(tmp_path):
    with Federation(tmp_path, "hr", names=["ann"], federation__attack_sample_bytes=2**22) as federation:
        federation.start().finish()
        for name in ("hub", "ann"):
            secure_fcil.add_task(["4", "5"], federation / name)
        federation.start().finish()
        result = secure_fcil.attack(federation / "ann", victims=30, effort=0.05)
        assert result.best_mse < result.prior_mse / 2
        x, y = blobs(seed=7)
        np.savez(federation / "ann/data.npz", x=x, y=y)
        with pytest.raises(DataError, match="task 1 have changed"):
            secure_fcil.attack(federation / "ann")


def test_records_in_another_form_get_no_new_budget(tmp_path):
    with Federation(tmp_path, names=["ann"], privacy__epsilon=8.0) as federation:
        federation.start().finish()
        federation.set("ann", deployment__id="second", data__vector_length=6, privacy__encryption=False)
        with pytest.raises(secure_fcil.SecureFcilError, match="would not know them again"):
            secure_fcil.client(federation / "ann")
        assert federation.charges("ann")


def test_the_servers_memory_is_flat_over_200_encrypted_rounds(tmp_path):
    settings = {"method__rounds": 100, "method__epochs": 1, "model__backbone": "mlp", "model__width": 128}
    with Federation(tmp_path, "fedavg", **settings) as federation:
        server, sizes = psutil.Process(federation.start("hub").processes["hub"].pid), []
        federation.start("ann", "bob").start("cat", before=linger)
        for done in (40, 202):
            traffic = federation.seen("hub", "exchange done", done)["bytes_up"]
            sizes.append(server.memory_info().rss)
        until(lambda: federation.processes["ann"].exitcode == 0)
    print(f"Server memory after 40 and 202 exchanges: {sizes}, with {traffic:,} bytes of uploads")
    # Keeping even one upload of each round would take a quarter of the traffic.
    assert sizes[1] - sizes[0] < traffic / 20


def linger():
    """Never says goodbye, so that the server is still there to be measured."""
    from secure_fcil.transport.grpc_link import GrpcLink

    GrpcLink.leave = lambda self, request: time.sleep(1000)
