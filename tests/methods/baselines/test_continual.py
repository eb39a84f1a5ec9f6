"""The signatures of FedEWC, FedLwF, FediCaRL and PackNet."""

import pytest
import torch
from torch.nn.functional import kl_div, normalize

from secure_fcil.methods import exemplars
from secure_fcil.methods.averaged import TEACHER, distillation
from secure_fcil.methods.baselines.fedewc import ANCHOR, FISHER
from secure_fcil.methods.baselines.packnet import OWNER
from secure_fcil.methods.interface import entries
from tests.methods.baselines.trace import MLP, Trace
from tests.support import assert_same, blobs

ALONE = {"model": MLP, "split__clients": 1}
EWC = ALONE | {"method__fisher_sample_rate": 1.0, "tasks": {"count": 3}}
FIRST = "features.backbone.1.weight"


def test_ewc_has_the_mean_squared_gradient_of_single_records():
    trace = Trace("fedewc", **EWC, method__fisher_cap=1e6)
    fit, end = trace.fitted(trace.rounds(0)[0]), trace.end(0)
    fit.model.load_state_dict(end.after, strict=False)
    squares = [
        fit.gradients(fit.loss(x[None], y[None])[0])[FIRST] ** 2
        for x, y in zip(*trace.records(0), strict=True)
    ]
    torch.testing.assert_close(
        end.locals[0][FISHER + FIRST], torch.stack(squares).mean(0), atol=1e-9, rtol=1e-3
    )
    assert end.uploads == [{"done": 1}]


def test_ewc_pulls_the_trained_weights_to_an_anchor_that_stays():
    trace = Trace("fedewc", **EWC, method__fisher_weight=7.0)
    for trip in trace.rounds(1):
        assert torch.equal(trip.locals[0][ANCHOR + FIRST], trace.end(0).after[FIRST])
    fit, local = trace.fitted(trip), trip.locals[0]
    expected = 7 * local[FISHER + FIRST] * (trip.before[FIRST] - local[ANCHOR + FIRST])
    assert expected.any()
    torch.testing.assert_close(fit.gradients(fit.penalty())[FIRST], expected, atol=0, rtol=1e-4)


def test_ewc_drifts_less_as_its_weight_rises():
    def drift(weight):
        trace = Trace("fedewc", **EWC, method__fisher_weight=weight, method__batch_size=8)
        local = trace.end(0).locals[0]
        return (local[FISHER + FIRST] * (trace.end(1).after[FIRST] - local[ANCHOR + FIRST]) ** 2).sum()

    assert drift(0.0) > drift(100.0) > drift(1000.0)


def test_lwf_keeps_its_teacher_and_stays_near_it():
    def divergence(weight):
        trace = Trace("fedlwf", **ALONE, tasks={"count": 2}, method__distillation_weight=weight)
        for trip in trace.rounds(1):
            assert_same(
                entries(trip.after, TEACHER),
                {name: trace.end(0).after[name] for name in trace.method.initial},
            )
        old, new = (
            trace.method.predictor(task, trace.end(task).after)(trace.records(1)[0]) for task in (0, 1)
        )
        return kl_div(new[:, :3].log_softmax(1), old.softmax(1), reduction="batchmean")

    assert divergence(3.0) < divergence(0.0) / 2


def test_distillation_has_a_gradient_only_away_from_the_teacher():
    logits = torch.tensor([[1.0, -2.0, 5.0]], requires_grad=True)
    (same,), (moved,) = (
        torch.autograd.grad(distillation(logits, torch.tensor([[t, -2.0]])), logits) for t in (1.0, 0.0)
    )
    assert same.abs().max() < 1e-7 < 0.01 < moved[0, 0]
    assert moved[0, 2] == 0


def test_herding_follows_its_definition():
    features, picks = normalize(torch.from_numpy(blobs(5)[0]).double()), []
    for count in range(1, 11):
        distances = (features.mean(0) - (features[picks].sum(0) + features) / count).norm(dim=1)
        distances[picks] = torch.inf
        picks.append(int(distances.argmin()))
    assert exemplars.herd(features, 10).tolist() == picks


def test_icarl_keeps_a_shrinking_prefix_replays_it_and_sends_none_of_it():
    trace = Trace("fedicarl", **ALONE, method__memory=25)
    memories = [
        [trace.end(task).locals[0][name] for name in (exemplars.VALUES, exemplars.LABELS)]
        for task in range(3)
    ]
    assert [len(labels) for _, labels in memories] == [24, 24, 24]
    (first, first_labels), (last, last_labels) = memories[0], memories[2]
    assert torch.equal(last[last_labels == 1], first[first_labels == 1][:4])

    x, y = trace.records(0)
    features = trace.method.network(0, trace.end(0).after).features(x[y == 1])
    assert torch.equal(
        first[first_labels == 1][0], x[y == 1][(features - features.mean(0)).norm(dim=1).argmin()]
    )

    fit = trace.fitted(trace.rounds(2)[1])
    assert fit.gradients(fit.penalty())["head.bias"][:4].sum() < 0
    wire = b"".join(
        value.float().numpy().tobytes() for trip in trace.trips for value in trip.uploads[0].values()
    )
    assert not any(record.numpy().tobytes() in wire for record in first)


def test_packnet_never_changes_an_old_task():
    trace = Trace(
        "packnet", model=MLP, tasks={"count": 3}, method__weight_decay=0.01, method__retraining_rounds=1
    )
    x = trace.records(0)[0]
    logits = [trace.method.predictor(task, trace.end(task).after)(x) for task in range(3)]
    assert torch.equal(logits[0], logits[2][:, :2])
    assert torch.equal(logits[1], logits[2][:, :4])
    owners = [trace.end(task).after[OWNER + FIRST] for task in range(3)]
    assert torch.equal(owners[0] == 1, owners[2] == 1)
    assert float((owners[2] == 0).float().mean()) == pytest.approx(0.5 * 0.75**2, abs=0.005)
    assert trace.final[FIRST][owners[2] == 3].all()
    assert not trace.final[FIRST][owners[2] == 0].any()
