"""The signatures of GLFC, LGA, TARGET, FedSpace, FedWeIT and FedKNOW."""

import numpy as np
import pytest
import torch
from torch import nn

from secure_fcil.errors import ConfigError
from secure_fcil.methods import averaging, proxy
from secure_fcil.methods.averaged import TEACHER
from secure_fcil.methods.baselines import fedknow, fedspace, fedweit, target
from secure_fcil.methods.interface import entries
from secure_fcil.models.seeding import seeded
from tests.methods.baselines.trace import MLP, Trace
from tests.support import blobs, config, experiment

ERRORS, OLD_TASKS = torch.tensor([0.1, 0.2, 0.6, 0.9, 0.3, 0.5]), torch.tensor([0, 0, 1, 1, -1, -1])
ONES, ZEROS = torch.ones(6), torch.zeros(6)
FIRST = "features.backbone.1"
CPU = torch.device("cpu")


def method_of(name, **keys):
    return experiment(config(name, **keys)).program.method


def test_glfc_evens_out_old_and_new_but_not_each_task_or_its_distillation():
    glfc = method_of("glfc")
    weights = 2 * glfc.losses(ONES, ZEROS, ERRORS, OLD_TASKS, 2)
    torch.testing.assert_close(weights, ERRORS / torch.tensor([0.45] * 4 + [0.4] * 2))
    assert weights[:2].mean() < 0.5
    assert torch.equal(glfc.losses(ZEROS, ONES, ERRORS, OLD_TASKS, 2), ONES / 2)


def test_lga_evens_out_each_task_and_its_distillation_too():
    lga = method_of("lga")
    weights = lga.losses(ONES, ZEROS, ERRORS, OLD_TASKS, 2)
    torch.testing.assert_close(weights.view(3, 2).mean(1), torch.ones(3))
    assert float(weights[1] / weights[0]) == pytest.approx(2 ** (2 / 3))
    assert torch.equal(lga.losses(ZEROS, ONES, ERRORS, OLD_TASKS, 2), weights)


@pytest.mark.parametrize("name", ["glfc", "lga"])
def test_the_proxy_rebuilds_records_from_gradients_and_serves_the_better_model(name):
    trace = Trace(name, split__clients=1, method__inversion_steps=200, method__perturbation_steps=0)
    sent = next(trip for trip in trace.trips if proxy.GRADIENTS in trip.exchange.uploads)
    assert sent.uploads[0].keys() == {proxy.GRADIENTS}
    assert sent.after[proxy.REBUILT_LABELS].tolist() == [0, 1, 2]
    assert torch.cdist(sent.after[proxy.REBUILT], trace.records(0)[0]).amin(1).max() < 0.5

    last = trace.rounds(0)[-1]
    spoiled = last.after | {"head.weight": -last.after["head.weight"]}
    spoiled |= trace.method.monitor(last.exchange, spoiled)
    assert torch.equal(trace.method.begin(1, spoiled)[TEACHER + "head.weight"], last.after["head.weight"])


def test_target_draws_a_pool_from_the_model_alone_and_distils_on_it():
    trace = Trace("target", model=MLP, method__synthesis_steps=20, method__epochs=10)
    state = trace.end(0).after
    with seeded(0, CPU):
        pool, wanted = trace.method.synthesise(0, state)
    assert (trace.method.predictor(0, state)(pool).argmax(1) == wanted).float().mean() > 0.8
    trip = trace.rounds(2)[0]
    one, other = (
        trace.upload(trip, **{target.POOL: each.half()})[f"{FIRST}.weight"]
        for each in (pool, pool.roll(1, 1))
    )
    assert not torch.allclose(one, other)
    assert all(local.keys() == {"records"} for local in trace.end(2).locals)


def test_target_matches_batch_norms_statistics_and_always_trains_its_student():
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 8))
    x, y = blobs()
    trace = Trace(
        "target", (x + 3, y), model, method__synthesis_steps=40, method__epochs=10, tasks={"count": 2}
    )
    stored = trace.end(0).after["features.backbone.0.running_mean"]
    assert (trace.final[target.POOL][-16:].mean(0) - stored).norm() < stored.norm() / 5
    with pytest.raises(ConfigError, match="student never trains"):
        method_of("target", method__warm_up_rounds=20)


def test_fedspace_takes_the_midpoint_and_pulls_up_classes_that_only_others_hold():
    trace = Trace("fedspace", tasks={"count": 1}, split={"clients": 3, "scheme": "quantity", "alpha": 2})
    trip = trace.rounds(0)[1]
    mean = sum(upload["head.weight"] for upload in trip.uploads)
    torch.testing.assert_close(trip.after["head.weight"], trip.before["head.weight"] + mean / 2)
    fit, own = trace.fitted(trip), trace.records(0)[1].unique()
    with seeded(0, CPU):
        pulled = fit.gradients(sum(fit.penalty() for _ in range(50)))["head.weight"]
    along = (pulled * trip.before[fedspace.PROTOTYPES]).sum(1)
    assert (along[~torch.isin(torch.arange(6), own)] < 0).all()
    assert torch.equal(trace.upload(trip)[fedspace.SUMS][:, -2] > 0, torch.isin(torch.arange(6), own))


def test_fedspace_pretrains_on_fractals_turns_images_and_keeps_absent_prototypes():
    x, y = blobs(width=64)
    images = (1 / (1 + np.exp(-x))).reshape(-1, 1, 8, 8), y
    trace = Trace("fedspace", images, model=MLP)
    census = trace.trips[0]
    assert not torch.equal(census.before[f"{FIRST}.weight"], census.after[f"{FIRST}.weight"])
    assert trace.final["head_turns.2.weight"].any()
    assert torch.equal(trace.final[fedspace.PROTOTYPES][:3], trace.end(0).after[fedspace.PROTOTYPES])


def test_fedweit_sends_its_share_of_units_and_averages_each_over_its_senders():
    trace = Trace("fedweit", model={"backbone": "mlp", "width": 20}, split={"clients": 2, "scheme": "iid"})
    trip = trace.rounds(0)[1]
    sent = [upload[fedweit.SENT + FIRST] > 0 for upload in trip.uploads]
    assert [int(upload[f"{FIRST}.weight"].any(1).sum()) for upload in trip.uploads] == [14, 14]
    alone, change = sent[0] & ~sent[1], trip.after[f"{FIRST}.weight"] - trip.before[f"{FIRST}.weight"]
    assert alone.any()
    own = trip.uploads[0][f"{FIRST}.weight"] / trip.uploads[0][averaging.SHARE].float()
    torch.testing.assert_close(change[alone], own[alone])
    assert not change[~sent[0] & ~sent[1]].any()
    assert torch.equal(trace.final[f"{fedweit.FOREIGN}1.{FIRST}"], trace.end(2).uploads[1][FIRST])


@pytest.mark.parametrize(("layer", "shape"), [(nn.Linear(3, 4), (5, 3)), (nn.Conv2d(3, 4, 2), (5, 3, 3, 3))])
@pytest.mark.parametrize("alpha", [0.0, 0.5])
@torch.no_grad()
def test_fedweit_uses_foreign_weights_exactly_when_it_attends_to_them(layer, shape, alpha):
    x, outputs = torch.rand(shape), []
    for _ in range(2):
        decomposed = fedweit.Decomposed(layer, torch.rand(2, *layer.weight.shape))
        decomposed.attention.weight[1] = alpha
        outputs.append(decomposed(x))
        torch.testing.assert_close(torch.func.functional_call(layer, decomposed.merged(), x), outputs[-1])
    assert torch.equal(*outputs) == (alpha == 0)


@pytest.mark.parametrize("margin", [0.0, 0.5])
def test_fedknow_turns_a_gradient_only_out_of_a_conflict(margin):
    with seeded(0, CPU):
        gradient, rows = torch.randn(50), torch.randn(6, 50)
    assert (rows @ gradient).min() < -1
    assert (rows @ (gradient + fedknow.integration(gradient, rows, margin) @ rows)).min() > -1e-3
    assert not fedknow.integration(gradient, rows * (rows @ gradient).sign()[:, None], margin).any()


def test_fedknow_keeps_a_tenth_of_the_weights_and_its_steps_agree_with_the_teacher():
    trace = Trace("fedknow", model={"backbone": "mlp", "width": 20}, tasks={"count": 3}, split__clients=1)
    assert [
        len(entries(trace.end(2).locals[0], f"task {task}.")[f"{FIRST}.weight"]) for task in range(3)
    ] == [24] * 3
    trip, (x, y) = trace.rounds(2)[1], trace.records(2)
    fit, teacher = trace.fitted(trip), trace.method.teacher(trace.step(trip))
    turned = fit.gradients(fit.loss(x, y).mean())
    keeping = fit.gradients(fedknow.distillation(fit.model(x), teacher(x)).mean())
    assert sum((turned[name] * keeping[name]).sum() for name in turned) > -2e-3
