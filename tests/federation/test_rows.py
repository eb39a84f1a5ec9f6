"""Uploads of one row per record, dFIL in the ledger, and the clients' own models."""

import numpy as np
import pytest
import torch
from torch import nn

import secure_fcil
from secure_fcil.errors import ConfigError, PrivacyError, UploadError
from secure_fcil.methods.interface import Exchange, Method
from secure_fcil.privacy.releases import Encodings
from secure_fcil.privacy.rows import Rows, RowsLayout
from tests.support import assert_same, blobs, config, final_state, run

DOUBLED = Encodings(name="doubled")
NAME = "tests.federation.test_rows:Doubler"


class Doubler(Method):
    """Twice a task, sends 2x. A client's own model always names the first class that it has sent."""

    protections = frozenset({"dfil"})

    def plan(self, task):
        uploads = {"values": Rows((12,)), "labels": Rows(classes=6)}
        return [Exchange(f"rows, round {number}", task, uploads, (DOUBLED,)) for number in (1, 2)]

    def client_step(self, exchange, state, data, local):
        values, labels, _ = data.rows(DOUBLED, lambda x: 2 * x)
        local.setdefault("class", labels.min())
        return {"values": values, "labels": labels}

    def aggregate(self, exchange, state, totals):
        return {f"{exchange.task}/{client}": rows["values"] for client, rows in totals.rows.items()}

    def personal_predictor(self, task, state, local, client):
        model = nn.Linear(12, len(self.context.arrived(task)))
        model.load_state_dict(
            {"weight": 0 * model.weight, "bias": torch.eye(len(model.bias))[local["class"]]}
        )
        return model


ZEROS = np.zeros((1200, 12), np.float32), np.arange(1200) % 6


def settings(**privacy):
    return config(
        NAME, split__scheme="iid", split__clients=2, tasks={"count": 2, "order": [1, 2, 1]}, privacy=privacy
    )


@pytest.mark.parametrize(("scope", "per_release", "total"), [("run", 0.25, 1.0), ("release", 1.0, 4.0)])
def test_dfil_adds_up_over_a_records_releases(scope, per_release, total, tmp_path):
    result = run(settings(dfil=1.0, dfil_scope=scope), tmp_path, ZEROS)
    # dFIL = 2^2 / s^2 for this encoder, and the grid raises s by at most a tenth.
    assert 0.95 < final_state(tmp_path)["2/0"].std() / (2 / per_release**0.5) < 1.2
    assert total / 1.2 < result.dfil_spent <= total
    assert secure_fcil.plan(settings(dfil=1.0, dfil_scope=scope), train=ZEROS, test=blobs()).dfil == total
    assert not result.encrypted


def test_each_client_may_set_its_own_dfil():
    result = run(settings(dfil=1.0, dfil_by_client={"client-2": 0.01}), None, ZEROS)
    assert [client.dfil_spent for client in result.clients] == pytest.approx([0.9, 0.009], rel=0.12)
    with pytest.raises(ConfigError, match="Did you mean 'client-"):
        run(settings(dfil=1.0, dfil_by_client={"client2": 0.01}))


def test_rows_arrive_unchanged_over_grpc_and_own_models_are_scored(tmp_path):
    result = run(settings(dfil="off"), tmp_path / "grpc", in_process=False)
    run(settings(dfil="off"), tmp_path / "threads")
    assert_same(state := final_state(tmp_path / "grpc"), final_state(tmp_path / "threads"))
    x, y = blobs()
    assert sorted(torch.cat([state["1/0"], state["1/1"]])[:, 0].tolist()) == sorted(2 * x[y >= 3, 0])
    assert result.accuracy_curve == pytest.approx([1 / 3, 1 / 6, 1 / 6])
    assert result.clients[0].personal_accuracy == pytest.approx(1 / 6)
    assert result.dfil_spent is None


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        ({}, "'values', 'labels' for every record.*Set privacy.dfil"),
        ({"dfil": 1.0, "epsilon": 8.0}, "DP cannot cover"),
    ],
)
def test_rows_need_a_stated_dfil_and_are_refused_under_dp(privacy, message):
    with pytest.raises(PrivacyError, match=message):
        run(settings(**privacy))


def test_bad_rows_are_refused_on_both_sides():
    layout = RowsLayout({"values": Rows((2,)), "labels": Rows(classes=3)}, max_rows=4)
    good = {"values": np.ones((3, 2), np.float32), "labels": np.arange(3)}
    head, body = layout.seal(good)
    assert all(np.array_equal(values, good[name]) for name, values in layout.open([head, body]).items())
    assert len(layout.open(layout.seal({name: values[:0] for name, values in good.items()}))["labels"]) == 0
    for change in [
        {"values": good["values"] * np.nan},
        {"labels": np.arange(1, 4)},
        {"labels": np.arange(2)},
    ]:
        with pytest.raises(UploadError):
            layout.seal(good | change)
    for blocks in [[], [head], [head, body[:-1]], [head, b"\xff" * len(body)], [(5).to_bytes(8), body]]:
        with pytest.raises(UploadError):
            layout.open(blocks)
