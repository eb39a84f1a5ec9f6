"""Dropouts, late joiners, revocation and new tasks, while the federation runs."""

import time
from functools import partial

import numpy as np
import pytest
import torch

import secure_fcil
from secure_fcil.deployment.results import OwnResults
from secure_fcil.deployment.site import Site
from secure_fcil.federation.charter import Charter
from secure_fcil.federation.client import Client
from tests.deployment.sites import NAMES, Federation, hang_in_second, until
from tests.support import MAIN, assert_same


def results(federation, name):
    return OwnResults.of(Site(federation / name), federation.run)


def counted(federation, name):
    return [(part.counted, part.exchanges) for part in results(federation, name).parts.values()]


def contributors(federation):
    return [event["contributors"] for event in federation.events("hub", "exchange done")]


def dawdle():
    """The first step takes several times the silence that would mark the client as gone."""
    work = Client._work
    Client._work = lambda self, index, *rest: (time.sleep(0 if index else 2), work(self, index, *rest))[1]


def hang_in_exchange_2():
    work = Client._work
    Client._work = lambda self, index, *rest: (time.sleep(1000 * (index == 2)), work(self, index, *rest))[1]


def test_a_slow_client_is_awaited_and_a_dead_one_is_not(tmp_path):
    with Federation(tmp_path, "fedavg", deployment__quorum=2, deployment__silence=0.8) as federation:
        federation.start("hub", "ann").start("bob", before=dawdle).start("cat", before=hang_in_exchange_2)
        federation.seen("hub", "exchange done", 2)
        federation.kill("cat")
        federation.finish("ann", "bob")
        assert contributors(federation) == [3, 3, 2, 2, 2, 2]
        assert federation.standings()["cat"]["state"] == "has yet to fetch the model"
        federation.start("cat").finish()
        assert_same(federation.model("cat"), federation.model())
        assert counted(federation, "cat") == [(2, 3), (0, 3)]
        assert federation.seen("cat", "passed over")["task"] == 1


def test_a_deadline_passes_over_a_slow_client_but_never_goes_below_the_quorum(tmp_path):
    with Federation(tmp_path, deployment__quorum=2, deployment__deadline=0.05) as federation:
        federation.start("hub", "ann").until_state("uploaded", "ann")
        until(lambda: federation.standings()["bob"]["awaited_seconds"] > 1)
        assert not contributors(federation)
        federation.start("bob").finish("ann", "bob")
        assert contributors(federation) == [2, 2]


def test_a_restarted_server_waits_for_a_dead_client_no_longer_than_before(tmp_path):
    with Federation(tmp_path, "fedavg", deployment__quorum=2, deployment__silence=3) as federation:
        federation.start("hub", "ann", "bob").start("cat", before=hang_in_exchange_2)
        federation.seen("hub", "exchange done", 2)
        for name in ("hub", "cat"):
            federation.kill(name)
        federation.start("hub").finish("ann", "bob")
        assert contributors(federation)[-1] == 2


def admit_anyone():
    Charter.admit = lambda *arguments: None


def test_a_client_sends_nothing_below_its_own_quorum_and_decrypts_nothing_either(tmp_path):
    with Federation(tmp_path, deployment__gather=0.05) as federation:
        federation.set("hub", deployment__quorum=1)
        federation.start("hub").seen("hub", "listening")
        assert "is 3, and the server's only 1" in federation.start("ann").seen("ann", "waiting")["reason"]
        assert not (federation / "ann/sent").exists()
        federation.kill("hub")
        assert federation.start("hub", before=admit_anyone).exit_code("ann") == 2
        assert "this client's quorum is 3" in federation.seen("ann", "error")["reason"]


def test_a_total_that_was_made_before_a_client_was_added_is_still_decrypted(tmp_path):
    with Federation(tmp_path, names=("ann", "bob")) as federation:
        federation.start("hub").start("ann", "bob", before=partial(hang_in_second, "_aggregate"))
        federation.seen("hub", "total sent", 2)
        for name in ("hub", "ann", "bob"):
            federation.kill(name)
        federation.enrol("cat")
        federation.start().finish()
        assert counted(federation, "cat") == [(0, 1), (0, 1)]


@pytest.mark.parametrize("method", [*MAIN, "glfc", "fedweit"])
def test_a_late_joiner_takes_part_in_a_task_that_is_added_later(method, tmp_path):
    """Bob replaces Cat in the middle of the added task, where the quorum cannot do without him."""
    with Federation(tmp_path, method, names=("ann", "cat")) as federation:
        federation.start().finish()
        for name in ("hub", "ann", "cat"):
            assert secure_fcil.add_task(["4", "5"], federation / name).number == 3
        federation.start("hub", "ann").start("cat", before=hang_in_last_round)
        until(lambda: (federation / "cat/hanging").exists())
        federation.kill("cat")
        federation.names.remove("cat")
        federation.enrol("bob")
        for name in ("hub", "ann", "bob"):
            secure_fcil.revoke("cat", federation / name)
        federation.rotate()
        federation.start("bob").finish()
        assert [bool(count) for count, _ in counted(federation, "bob")] == [False, False, True]
        last = results(federation, "ann").tasks[3]
        assert (last.personal_accuracy or last.accuracy) > (0.25 if method == "fedavg" else 0.6)


def hang_in_last_round():
    work = Client._work

    def hanging(self, index, *rest):
        exchanges = self._program.exchanges
        if index >= max((i for i, exchange in enumerate(exchanges) if exchange.sampled), default=0):
            (self._store.path.parents[1] / "hanging").touch()
            time.sleep(1000)
        return work(self, index, *rest)

    Client._work = hanging


def test_a_task_added_to_a_running_federation_gives_the_model_of_one_planned_from_the_start(tmp_path):
    with Federation(tmp_path / "planned") as planned, Federation(tmp_path / "added") as added:
        for name in ("hub", *NAMES):
            secure_fcil.add_task(["4", "5"], planned / name)
        planned.start()
        added.start("hub", "ann", "bob").until_state("uploaded", "ann", "bob")
        for name in ("hub", "ann"):
            secure_fcil.add_task(["4", "5"], added / name)
        added.seen("hub", "files read")
        added.start("cat").seen("hub", "exchange done", 2)
        added.until_state("lacks this task: run add-task there", "bob", "cat")
        for name in ("bob", "cat"):
            secure_fcil.add_task(["5", "4"], added / name)
        assert_same(added.finish().model(), planned.finish().model())
        assert not torch.equal(added.model()["weights"][4], torch.zeros(96))


def test_after_a_revocation_the_same_noise_goes_out_under_a_key_that_the_revoked_client_lacks(tmp_path):
    with Federation(tmp_path, names=(*NAMES, "dan"), privacy__epsilon=8.0) as federation:
        federation.start("hub", "ann", "bob", "dan").until_state("uploaded", "ann", "bob", "dan")
        federation.names.remove("dan")
        for name in ("hub", *NAMES):
            secure_fcil.revoke("dan", federation / name)
        assert federation.exit_code("dan") == 2
        assert "'dan' was revoked" in federation.seen("dan", "error")["reason"]
        for name in ("hub", "ann"):
            assert "'dan', who was revoked" in federation.seen(name, "on hold")["reason"]
        federation.rotate()
        federation.start("cat").finish()
        assert contributors(federation) == [3, 3, 3]
        assert "dan" not in (federation / "hub/public/federation-key.json").read_text().split('"maker"')[0]
        assert len(set(map(federation.charges, NAMES))) == 1


def work_until_the_files_change():
    work = Client._work

    def outlasting(self, *arguments):
        site = Site(self._store.path.parents[1])
        (site / "working").touch()
        until(lambda: site.settings()[1].revoked)
        return work(self, *arguments)

    Client._work = outlasting


def test_a_step_that_outlasts_a_revocation_is_not_sent(tmp_path):
    with Federation(tmp_path) as federation:
        federation.start("hub").start("ann", before=work_until_the_files_change)
        until((federation / "ann/working").exists)
        secure_fcil.revoke("cat", federation / "ann")
        federation.seen("ann", "on hold")
        assert not (federation / "ann/sent").exists()


def test_without_encryption_a_revocation_needs_no_new_key(tmp_path):
    with Federation(tmp_path, privacy__encryption=False) as federation:
        federation.start("hub", "ann", "bob").until_state("uploaded", "ann", "bob")
        for name in ("hub", "ann", "bob"):
            secure_fcil.revoke("cat", federation / name)
        assert contributors(federation.finish("hub", "ann", "bob")) == [2, 2]


def test_the_ledger_outlives_a_run_the_clients_keys_and_the_labels(tmp_path):
    with Federation(tmp_path, names=["ann"], privacy__epsilon=8.0) as federation:
        for name in ("hub", "ann"):
            federation.set(name, data__test="data.npz")
        assert 7.9 < results(federation.start().finish(), "ann").tasks[2].epsilon <= 8
        charges = federation.charges("ann")
        for name in ("hub", "ann"):
            federation.set(name, deployment__id="second")
            (federation / name / "public/federation-key.json").unlink()
        old = federation.fingerprints["ann"]
        secure_fcil.revoke("ann", federation / "hub")
        with pytest.raises(secure_fcil.SecureFcilError, match="request --new-keys"):
            secure_fcil.provision([federation / "ann/ann.request"], federation / "hub")
        path, federation.fingerprints["ann"] = secure_fcil.request("ann", federation / "ann", new_keys=True)
        assert federation.fingerprints["ann"] != old
        secure_fcil.provision([path], federation / "hub")
        federation.enrol()
        with np.load(federation / "ann/data.npz") as data:
            x, y = data["x"], data["y"]
        np.savez(federation / "ann/data.npz", x=x, y=y ^ 1)
        assert 7.9 < results(federation.start().finish(), "ann").tasks[2].epsilon <= 8
        assert "at the epsilon cap" in (federation / "ann/log").read_text()
        assert federation.charges("ann") == charges


@pytest.mark.parametrize(
    ("lowered", "message"),
    [
        ({"privacy__epsilon": "off"}, "disagree on: privacy"),
        ({"privacy__encryption": False}, "client encrypts"),
    ],
)
def test_a_client_sends_nothing_to_a_server_with_weaker_settings(lowered, message, tmp_path):
    with Federation(tmp_path, names=["ann"], privacy__epsilon=8.0) as federation:
        federation.set("hub", **lowered)
        assert federation.start().exit_code("ann") == 2
        assert message in federation.seen("ann", "error")["reason"]
        assert not (federation / "ann/sent").exists()
