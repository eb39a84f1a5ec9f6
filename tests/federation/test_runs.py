"""Runs on one machine: tables, resuming, and the folder's guards."""

import json
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock

import secure_fcil
from secure_fcil.errors import ConfigError, FederationError, PrivacyError
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.server import Server
from secure_fcil.transport.v1.federation_pb2 import KIND_CONTRIBUTE
from tests.support import assert_same, blobs, config, final_state, run


class Crash(Exception):
    pass


def crashed(settings, out, monkeypatch, exchange=5):
    """Run until every upload of `exchange` has left, and return those uploads."""
    uploads, real_push = {}, Server.push

    def push(self, client, upload, blocks):
        blocks = list(blocks)
        if (upload.exchange, upload.kind) == (exchange, KIND_CONTRIBUTE):
            uploads[client] = blocks
            if len(uploads) == len(self.clients):
                raise Crash
        real_push(self, client, upload, blocks)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Server, "push", push)
        run(settings, out)
    return uploads


@pytest.mark.parametrize("encryption", [True, False])
def test_a_resumed_run_ends_as_an_unbroken_one(encryption, tmp_path, monkeypatch):
    settings = config("fedprok", privacy__encryption=encryption)
    crashed(settings, tmp_path / "broken", monkeypatch)
    resumed, whole = run(settings, tmp_path / "broken"), run(settings, tmp_path / "whole")
    assert_same(final_state(tmp_path / "broken"), final_state(tmp_path / "whole"))
    assert resumed.accuracy_matrix == whole.accuracy_matrix
    assert run(settings, tmp_path / "broken") == resumed


def test_under_dp_a_retry_resends_the_same_bytes_and_spends_nothing(tmp_path, monkeypatch):
    settings = config("fedprok", privacy__epsilon=2.0)
    assert crashed(settings, tmp_path, monkeypatch) == crashed(settings, tmp_path, monkeypatch)
    result = run(settings, tmp_path)
    assert 1.99 < result.epsilon <= 2
    assert not result.notes


@pytest.mark.parametrize(
    ("lost", "error", "message"),
    [
        ("clients/client-2.sqlite", PrivacyError, "what the records have spent"),
        ("clients/federation.key", PrivacyError, "federation key"),
        ("clients", PrivacyError, "Put it back"),
        ("server/latest.state", FederationError, "latest.state is missing"),
        ("server", FederationError, "lost its checkpoints"),
        ("run.json", ConfigError, "no run.json"),
    ],
)
def test_a_run_does_not_go_on_without_its_files(lost, error, message, tmp_path, monkeypatch):
    settings, out = config("fedprok", privacy__epsilon=2.0), tmp_path / "run"
    crashed(settings, out, monkeypatch)
    shutil.move(out / lost, tmp_path / "aside")
    with pytest.raises(error, match=message):
        run(settings, out)
    shutil.move(tmp_path / "aside", out / lost)
    assert not run(settings, out).notes


def test_a_damaged_checkpoint_is_refused(tmp_path, monkeypatch):
    crashed(config("fedprok"), tmp_path, monkeypatch)
    path = tmp_path / "server" / "latest.state"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FederationError, match="damaged"):
        run(config("fedprok"), tmp_path)


def test_a_folder_holds_one_run(tmp_path):
    first = run(config(), tmp_path)
    with pytest.raises(ConfigError, match=r"method\.ridge was 0\.1 and is now 2\.0"):
        run(config(method__ridge=2.0), tmp_path)
    with pytest.raises(ConfigError, match="the data has changed"):
        run(config(), tmp_path, blobs(seed=9))
    with FileLock(tmp_path / ".lock"), pytest.raises(FederationError, match="Another run"):
        run(config(), tmp_path)
    assert run(config(federation__timeout=600.0), tmp_path) == first
    assert json.loads((tmp_path / "result.json").read_text())["last_accuracy"] == first.last_accuracy
    assert (tmp_path / "clients").stat().st_mode & 0o777 == 0o700


def test_more_records_than_the_sums_range_are_refused():
    with pytest.raises(ConfigError, match=r"federation\.max_records = 10"):
        run(config(federation__max_records=10))
    assert run(config(federation__max_records=10**9)).last_accuracy > 0.95


def test_under_dp_removing_a_record_moves_no_other():
    def held(x, y):
        settings = config(privacy__epsilon=1.0, tasks__order=[1, 2, 1, 3], tasks__returning="new")
        prepared = prepare(settings, train=(x, y))
        rows = prepared.dataset.train.stored()
        hands = enumerate(prepared.hands)
        return {(c, t, rows[p].tobytes()) for c, hand in hands for t, task in enumerate(hand) for p in task}

    x, y = blobs()
    everything = held(x, y)
    fewer = [held(np.delete(x, row, 0), np.delete(y, row)) for row in (0, 50, 239)]
    assert 170 < len(everything) < 215
    assert all(some <= everything and len(everything - some) <= 1 for some in fewer)


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    label = np.repeat(np.arange(4), 60)
    dose, year = 1e-6 * (label % 2 + rng.normal(0, 0.1, 240)), 1e9 + label // 2 + rng.normal(0, 0.1, 240)
    dose[::17] = np.nan
    rows = [
        f"{d!r},{y!r},7,{'ab'[i % 2]},c{c}".replace("nan", "")
        for i, (d, y, c) in enumerate(zip(dose.tolist(), year.tolist(), label, strict=True))
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["dose,year,constant,ward,outcome", *rows]))
    data = {"train": str(path), "test": str(path), "label": "outcome"}
    return {"data": data, "tasks": {"count": 2}, "method": {"random_features": 64}}, np.stack([dose, year])


def test_a_tables_columns_are_standardised_across_the_federation(table, tmp_path):
    settings, columns = table
    result = secure_fcil.run(settings, tmp_path / "run", in_process=True)
    state = final_state(tmp_path / "run")
    torch.testing.assert_close(
        state["scale.mean"], torch.tensor([7.0, *np.nanmean(columns, 1)]), rtol=1e-12, atol=0
    )
    torch.testing.assert_close(
        state["scale.std"], torch.tensor([1.0, *np.nanstd(columns, 1)]), rtol=1e-6, atol=0
    )
    assert result.last_accuracy > 0.9


def test_under_dp_a_tables_scaling_must_be_declared(table):
    settings = table[0] | {"privacy": {"epsilon": 50.0}}
    with pytest.raises(PrivacyError, match=r"'constant', 'dose', 'year'.*data\.scale"):
        secure_fcil.plan(settings)
    scale = {
        "dose": {"mean": 5e-7, "std": 5e-7},
        "year": {"mean": 1e9 + 0.5, "std": 0.5},
        "constant": {"mean": 7, "std": 1},
    }
    assert secure_fcil.run(settings, overrides={"data.scale": scale}, in_process=True).last_accuracy > 0.85


@pytest.mark.parametrize("encryption", [True, False])
def test_the_plan_predicts_the_traffic(encryption):
    settings = config("fedprok", privacy__encryption=encryption, federation__clients_per_round=2)
    planned = secure_fcil.plan(settings, train=blobs(), test=blobs())
    # Under encryption, the client that aggregates also sends the new state.
    assert planned.bytes_up == pytest.approx(run(settings).bytes_up, rel=0.03 if encryption else 0)
