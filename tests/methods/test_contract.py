"""What every registered method must do under every policy."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import secure_fcil
from benchmarks.results import DOCS, protections_page
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.methods.registry import BUILT_IN, method_class
from tests.support import (
    BASELINES,
    MAIN,
    TRANSFORMERS,
    UNENCRYPTED,
    assert_same,
    blobs,
    config,
    data_for,
    experiment,
    final_state,
    run,
)

WITH_DP = [name for name in BUILT_IN if "dp" in method_class(name).protections]
every_method = pytest.mark.parametrize("method", BUILT_IN)
every_dp_method = pytest.mark.parametrize("method", WITH_DP)
POLICIES = {"no noise": {}, "dp": {"epsilon": 8.0}, "dfil": {"dfil": 10.0}}


@every_method
@pytest.mark.parametrize("policy", POLICIES)
def test_it_runs_three_unequal_tasks_or_is_refused_up_front(method, policy, tmp_path):
    settings = config(method, privacy=POLICIES[policy], model={"backbone": "mlp", "width": 32})
    if POLICIES[policy] and policy not in method_class(method).protections:
        with pytest.raises((PrivacyError, ConfigError), match=method):
            run(settings, tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return
    result = run(settings, tmp_path, blobs(per_class=150))
    assert [len(task) for task in result.tasks] == [3, 1, 2]
    # Without a global model, accuracy is that of clients who may lack a class.
    assert result.accuracy_curve[0] > (0.4 if (method, policy) == ("fedweit", "dp") else 0.6)
    assert result.encrypted == ("encryption" in method_class(method).protections)
    assert 7.9 < result.epsilon <= 8 if policy == "dp" else result.epsilon is None
    assert 0 < result.dfil_spent <= 10 if policy == "dfil" else result.dfil_spent is None
    assert not [note for note in result.notes if "cap" in note]


@pytest.mark.parametrize("method", sorted(UNENCRYPTED))
def test_sums_that_the_server_must_read_are_refused_until_encryption_is_turned_off(method):
    with pytest.raises(PrivacyError, match=method_class(method).refusal("encryption")):
        experiment(config(method, privacy__encryption=True))


@every_method
def test_grpc_in_process_and_no_encryption_give_the_same_bits(method, tmp_path):
    common = {"model": {"backbone": "mlp", "width": 16}, "federation__clients_per_round": 2}
    results = [
        run(config(method, **common), tmp_path / "grpc", in_process=False),
        run(config(method, **common), tmp_path / "threads"),
        run(config(method, privacy__encryption=False, **common), tmp_path / "plain"),
    ]
    assert_same(final_state(tmp_path / "grpc"), final_state(tmp_path / "threads"))
    assert_same(final_state(tmp_path / "grpc"), final_state(tmp_path / "plain"))
    assert results[0].accuracy_matrix == results[1].accuracy_matrix == results[2].accuracy_matrix


@pytest.mark.parametrize(
    ("method", "epsilon"),
    [*product(BUILT_IN, ["off"]), *product(WITH_DP, [8.0]), *product(["analytic", "fedprok"], [0.1, 100.0])],
)
def test_clients_with_five_records_or_none_take_part(method, epsilon):
    x, y = blobs(per_class=1)
    settings = config(
        method,
        split__clients=2 if method in BASELINES else 4,
        privacy__epsilon=epsilon,
        data__classes=list(range(6)),
    )
    result = run(settings, None, (x[:5], y[:5]))
    assert sum(sum(client.records) for client in result.clients) == 5
    assert any(0 in client.records for client in result.clients)
    assert result.epsilon is None if epsilon == "off" else 0.9 * epsilon < result.epsilon <= epsilon


@every_dp_method
def test_two_runs_with_one_seed_have_different_noise(method, tmp_path):
    for name in "ab":
        run(config(method, privacy__epsilon=8.0, split__clients=1, tasks={"count": 1}), tmp_path / name)
    first, second = final_state(tmp_path / "a"), final_state(tmp_path / "b")
    trained = [
        name for name in first if "weight" in name and first[name].is_floating_point() and first[name].any()
    ]
    assert trained
    assert not any(torch.equal(first[name], second[name]) for name in trained)


SCENARIOS = {
    "returning": {"tasks__order": [1, 2, 1, 3, 1], "split__clients": 1},
    "sampled": {"federation__clients_per_round": 1},
    "asynchronous": {"split__scheme": "asynchronous", "split__clients": 2, "tasks": {"count": 2}},
}
# The other baselines have FedAvg's releases, or one more of a kind that these have.
OWN_RELEASES = [name for name in WITH_DP if name in (*MAIN, "joint", "fedewc")]


@pytest.mark.parametrize(
    ("method", "scenario"),
    [*product(WITH_DP, ["returning"]), *product(OWN_RELEASES, ["sampled", "asynchronous"])],
)
def test_the_planned_epsilon_covers_a_records_whole_life(method, scenario):
    settings = config(method, privacy__epsilon=3.0, split__beta=100.0, **SCENARIOS[scenario])
    planned = secure_fcil.plan(settings, **data_for(settings))
    result = run(settings)
    assert result.epsilon == pytest.approx(planned.epsilon)
    assert result.epsilon <= 3
    assert not [note for note in result.notes if "cap" in note]


@pytest.mark.parametrize("method", [name for name in BUILT_IN if name not in TRANSFORMERS])
def test_images_work_with_a_convolutional_backbone(method):
    x, y = blobs(width=64)
    images = (1 / (1 + np.exp(-x))).reshape(-1, 1, 8, 8), y
    settings = config(method, model={"backbone": "cnn", "width": 4}, split__scheme="iid")
    assert run(settings, None, images, images).accuracy_curve[0] > 0.6


@pytest.mark.parametrize("method", [name for name in WITH_DP if method_class(name).trains_backbone])
def test_batch_norm_is_refused_under_dp_before_round_one(method):
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8, affine=False))
    with pytest.raises(PrivacyError, match=r"BatchNorm1d.*GroupNorm"):
        experiment(config(method, privacy__epsilon=8.0), model=model)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Peak(nn.Linear):
    """Remembers the largest value that it has seen, if that is above what made-up records hold."""

    def __init__(self):
        super().__init__(12, 8)
        self.register_buffer("peak", torch.tensor(100.0))

    def forward(self, x):
        self.peak = self.peak.maximum(x.detach().max())
        return super().forward(x)


@pytest.mark.parametrize("method", [name for name in WITH_DP if name not in TRANSFORMERS])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Centred, "other records"),
        (partial(nn.BatchNorm1d, 12, track_running_stats=False), "BatchNorm1d"),
        (Peak, "peak"),
    ],
    ids=["centred", "batch statistics", "running maximum"],
)
def test_a_backbone_that_couples_records_is_refused_under_dp(method, frozen, model, message):
    with pytest.raises(PrivacyError, match=message):
        experiment(config(method, privacy__epsilon=8.0, model={"frozen": frozen}), model=model())


@every_method
def test_the_registry_has_its_settings(method):
    assert BUILT_IN[method][1] is method_class(method).Settings


def test_the_page_of_protections_is_the_one_that_the_code_gives():
    assert (DOCS / "protections.md").read_text(encoding="utf-8") == protections_page()


@pytest.mark.parametrize("method", BASELINES)
@pytest.mark.parametrize("scenario", ["returning", "asynchronous"])
def test_a_baseline_learns_classes_that_come_back_or_differ_between_clients(method, scenario):
    result = run(config(method, **SCENARIOS[scenario] | {"split__beta": 100.0}))
    assert result.accuracy_curve[0] > 1.2 / len(result.tasks[0])
    assert None not in result.accuracy_curve
