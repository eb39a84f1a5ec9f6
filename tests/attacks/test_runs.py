"""Attacks on finished runs."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch

import secure_fcil
from attacks.finished import finished_run
from attacks.runs import exchanges_by_target
from secure_fcil.errors import ConfigError, DataError, PrivacyError
from secure_fcil.federation.client import Client
from secure_fcil.federation.reopening import Given
from secure_fcil.privacy.private_handle import PrivateHandle
from secure_fcil.privacy.rows import RowsLayout
from tests.support import MAIN, blobs, config, data_for, experiment, run

DATA = {"train": blobs(), "test": blobs(seed=1)}
MLP = {"backbone": "mlp", "width": 32}


def attack(out, target=None, data=DATA, **options):
    return secure_fcil.attack(out, target, **data, **{"effort": 0.1} | options)


# Of the baselines, one for each kind of upload, memory and model.
@pytest.mark.parametrize("method", [*MAIN, "fedewc", "glfc", "fedweit", "pilora", "remind"])
def test_every_target_of_every_method(method, tmp_path):
    settings = config(method, model=MLP, privacy={"encryption": False})
    run(settings, tmp_path, **(data := data_for(settings)))
    targets = list(exchanges_by_target(experiment(settings).program))
    expected = {
        "analytic": ["prototypes"],
        "fedprok": ["prototypes", "gradients"],
        "pfedmxf": ["prototypes", "gradients"],
        "hr": ["latents", "prototypes", "gradients"],
        "tagfed": ["features"],
        **{name: ["latents", "gradients"] for name in ("fedicarl", "glfc", "lga", "remind", "remind-plus")},
    }
    assert targets == [*expected.get(method, ["gradients"]), "membership"]
    if method not in (*MAIN, "fedewc"):
        targets = targets[:1] if method == "remind" else ["gradients"]
    for target in targets:
        result = attack(tmp_path, target, data, victims=100)
        stored = json.loads((tmp_path / "attack.json").read_text())
        assert (stored["target"], stored["verdict"]) == (target, result.verdict)
        assert stored.keys() >= {"bound_unbiased", "prior_mse", "best_mse", "reidentified"}
        for found in result.findings:
            assert found.controls[0].mse.value < found.prior_mse
        if method == "glfc":
            assert (result.findings[-1].labels_recovered, result.findings[-1].verdict) == (1, "leaks")
    assert secure_fcil.report(tmp_path).read_text().count('<p class="state"><b') == 3 + len(targets)


def test_the_attacker_gets_every_row_that_was_sent_of_a_victim(tmp_path, monkeypatch):
    sent, seal, views = [], RowsLayout.seal, []
    monkeypatch.setattr(RowsLayout, "seal", lambda self, values: sent.append(values) or seal(self, values))
    keys = {"method__rounds": 2, "tasks__order": [1, 2, 1, 3], "split__clients": 1}
    result = run(config("tagfed", model=MLP, privacy={"dfil": 8.0}, **keys), tmp_path)

    def spy(view):
        views.append(view)
        return view.prior.centres(view.labels)

    found = attack(tmp_path, attacks={"spy": spy})
    assert [len(view.releases) for view in views] == [4, 2, 2]
    assert all(view.present.all() for view in views)
    rows = {row.tobytes() for values in sent for row in values.get("features", ())}
    assert {row.numpy().tobytes() for view in views for each in view.releases for row in each.values} <= rows
    assert found.bound_unbiased == 1 / result.dfil_spent
    assert found.verdict == "leaks"


def test_noise_decides_whether_stored_codes_leak(tmp_path):
    for dfil, verdict in (("off", "leaks"), (1e-4, "resisted")):
        data = {"train": blobs(per_class=200), "test": DATA["test"]}
        run(config("hr", privacy={"dfil": dfil}, split__clients=1), tmp_path / verdict, **data)
        assert attack(tmp_path / verdict, data=data, threshold=0.1).verdict == verdict


def test_a_class_of_one_record_is_given_away_to_a_key_holder(tmp_path):
    x, y = blobs(per_class=300)
    lone = (y != 0) | (np.arange(len(y)) == 0)
    data = {"train": (x[lone], y[lone]), "test": DATA["test"]}
    run(config("fedprok"), tmp_path, **data)
    result = attack(tmp_path, data=data, effort=0.5)
    (found,) = result.findings
    assert found.view.startswith("A key holder")
    assert "only ciphertext" in result.notes[0]
    assert [(score.name, score.copied) for score in found.by_class_size] == [("1 record", 1), ("over 64", 0)]
    assert result.verdict == "leaks"


def test_a_gram_matrix_gives_away_a_small_tasks_records(tmp_path):
    data = {"train": blobs(per_class=8), "test": blobs(seed=1, per_class=100)}
    run(config(method__random_features=256), tmp_path, **data)
    assert attack(tmp_path, data=data, effort=0.5).reidentified > 0.8


@pytest.mark.parametrize("encryption", [False, True])
def test_the_update_of_a_client_with_one_record_gives_it_away(encryption, tmp_path):
    x, y = blobs()
    kept = (y > 2) | (np.arange(len(y)) == 50)
    data = {"train": (x[kept], y[kept]), "test": DATA["test"]}
    keys = {"method__epochs": 1, "data__classes": list(range(6)), "privacy__encryption": encryption}
    run(config("fedavg", model=MLP, **keys), tmp_path, **data)
    result = attack(tmp_path, data=data, effort=0.5)
    assert [found.view.split(":")[0] for found in result.findings] == (
        ["A key holder"] if encryption else ["The server"] * 2
    )
    assert all(found.labels_recovered == 1 for found in result.findings)
    assert result.best_mse < 1e-3 * result.prior_mse
    assert result.verdict == "leaks"


def test_a_client_attacks_its_own_uploads_without_the_others_files(tmp_path):
    run(config("fedprok"), tmp_path)
    for name in ("client-1.key", "client-3.key"):
        (tmp_path / "clients" / name).unlink()
    assert "client-2" in attack(tmp_path, client="client-2").findings[0].view
    with pytest.raises(PrivacyError, match=r"client-1\.key is missing"):
        attack(tmp_path)


@pytest.mark.parametrize("method", ["analytic", "fedavg"])
def test_the_audit_passes_the_real_mechanism_and_catches_one_without_noise(method, tmp_path, monkeypatch):
    data = {"train": blobs(width=200), "test": blobs(width=200, seed=1)}
    steps = {"method__dp_steps": 8} if method == "fedavg" else {}
    run(config(method, privacy__epsilon=1.0, **steps), tmp_path, **data)
    real = attack(tmp_path, "membership", data, victims=900)
    assert real.audit.epsilon_lower_bound < real.audit.epsilon_claimed <= 1
    assert real.verdict == "resisted"

    start = PrivateHandle.__init__

    def with_too_little_noise(self, *arguments):
        start(self, *arguments)
        draw = self._noise.normal
        self._noise.normal = lambda *shape, **options: draw(*shape, **options) / 100

    monkeypatch.setattr(PrivateHandle, "__init__", with_too_little_noise)
    broken = attack(tmp_path, "membership", data, victims=900)
    assert broken.audit.epsilon_lower_bound > 1
    assert broken.verdict == "leaks"


def test_a_tables_error_is_given_by_column(tmp_path):
    x, y = blobs(width=2)
    rows = [
        f"{50 + 9 * a},{b},{'xy'[place % 2]},{label}"
        for place, ((a, b), label) in enumerate(zip(x, y, strict=True))
    ]
    (tmp_path / "t.csv").write_text("\n".join(["age,<b>,site,label", *rows]))
    settings = {"data": {"train": str(tmp_path / "t.csv"), "label": "label"}, "tasks": {"count": 2}}
    secure_fcil.run(
        settings, tmp_path / "run", overrides=["method.name=hr", "method.rounds=1"], in_process=True
    )
    errors = attack(tmp_path / "run", data={}).findings[0].closest.column_mse
    assert list(errors) == ["<b>", "age", "site = x", "site = y"]
    assert errors["age"] < 0.05
    assert attack(tmp_path / "run", "membership", {}, victims=50).audit.canaries == 50
    assert "&lt;b&gt;" in secure_fcil.report(tmp_path / "run").read_text()


def test_private_records_are_shown_only_on_request(tmp_path):
    x, y = blobs(width=64)
    data = {"train": ((1 / (1 + np.exp(-x))).reshape(-1, 1, 8, 8), y)}
    secure_fcil.run(config("hr"), tmp_path, in_process=True, **data)

    def pictures(**options):
        return secure_fcil.report(tmp_path, **options).read_text().count("data:image/png")

    attack(tmp_path, data=data, show_records=True)
    assert (pictures(), pictures(show_records=True)) == (0, 1)
    assert "picture" not in (tmp_path / "attack.json").read_text()
    assert attack(tmp_path, data=data).findings[0].picture is None
    assert (pictures(show_records=True), list(tmp_path.rglob("*.png"))) == (0, [])


def test_the_sample_is_bounded_and_encrypted(tmp_path):
    run(config("hr", federation__attack_sample_bytes=30_000), tmp_path)
    with finished_run(tmp_path, None, Given(**DATA)) as finished:
        specimens = finished.specimens("client-1", range(len(finished.experiment.program.exchanges)))
    with closing(sqlite3.connect(tmp_path / "clients" / "client-1.sqlite")) as database:
        stored = b"".join(
            data for (data,) in database.execute("SELECT data FROM blocks WHERE kind = 'specimen'")
        )
    assert 10_000 < len(stored) <= 30_000
    for specimen in specimens.values():
        assert not any(v.numpy().tobytes() in stored for v in specimen.values() if v.numel() > 8)
    assert (tmp_path / "clients" / "client-1.key").stat().st_mode & 0o777 == 0o600


def test_a_resumed_run_goes_on_with_the_same_sample(tmp_path, monkeypatch):
    settings = config("tagfed", model=MLP, method__rounds=2, method__records_per_class=5)
    run(settings, tmp_path / "whole")
    contribute = Client._contribute
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Client, "_contribute", lambda self, index: contribute(self, index) if index < 1 else stop()
        )
        run(settings, tmp_path / "resumed")
    run(settings, tmp_path / "resumed")
    samples = []
    for name in ("whole", "resumed"):
        with finished_run(tmp_path / name, None, Given(**DATA)) as finished:
            samples.append(finished.specimens("client-1", [1])[1])
    assert all(torch.equal(samples[0][name], samples[1][name]) for name in samples[0])


def stop():
    raise KeyboardInterrupt


def test_mistakes_are_named(tmp_path):
    run(config("fedavg", federation__attack_sample_bytes=0), tmp_path)
    assert not list(tmp_path.glob("clients/client-*.key"))
    for arguments, error, message in [
        ({"target": "gradient"}, ConfigError, "Did you mean 'gradients'"),
        ({"target": "latents"}, ConfigError, "fedavg releases no latents. Choose from gradients, membership"),
        ({"client": "client-9"}, ConfigError, "no client of this run"),
        ({"data": {}}, ConfigError, "same train="),
        ({"data": {"train": blobs(seed=5), "test": DATA["test"]}}, ConfigError, "the data has changed"),
        ({"threshold": 5}, ConfigError, "threshold = 5"),
        ({"attacks": {"mine": print}}, ConfigError, "not to gradients"),
        ({}, DataError, "attack_sample_bytes"),
    ]:
        with pytest.raises(error, match=message):
            attack(tmp_path, **arguments)
    assert not (tmp_path / "attack.json").exists()
    with pytest.raises(DataError, match="finished run"):
        attack(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("method", "keys", "gap"),
    [
        ("fedavg", {}, "looks for only 8"),
        ("analytic", {}, "Gram matrix was not attacked"),
        ("fedprok", {"federation__attack_sample_bytes": 2500}, "did not fit"),
    ],
)
def test_what_was_not_attacked_has_not_resisted(method, keys, gap, tmp_path):
    data = {"train": blobs(per_class=600), "test": blobs(seed=1, per_class=100)}
    run(config(method, **keys), tmp_path, **data)
    result = attack(tmp_path, data=data, effort=0.25)
    assert result.verdict == "inconclusive"
    assert gap in result.reason


def test_the_most_exposed_task_is_attacked_first(tmp_path):
    run(config("tagfed", model=MLP, tasks__order=[1, 2, 3, 3], split__clients=1), tmp_path)
    seen = []
    spy = {"spy": lambda view: seen.append(view) or view.prior.centres(view.labels)}
    result = attack(tmp_path, victims=20, attacks=spy, client="client-1")
    assert [(len(view.releases), set(view.labels.tolist())) for view in seen] == [(2, {4, 5})]
    assert "1 most exposed of 3 tasks" in result.notes[0]
    assert (result.options["client"], result.options["attacks"]) == ("client-1", ["spy"])


def test_an_audit_runs_as_a_client_that_trains(tmp_path):
    settings = config("fedprok", privacy__epsilon=1.0, split__clients=8, federation__clients_per_round=1)
    run(settings, tmp_path)
    program = experiment(settings).program
    idle = next(c for c in program.clients if not any(r.contributors == {c} for r in program.rounds))
    assert "updates" in [each.name for each in attack(tmp_path, "membership", victims=300).audit.attacks]
    result = attack(tmp_path, "membership", victims=300, client=idle)
    assert (result.verdict, "not audited" in result.reason) == ("inconclusive", True)
