"""The signatures of L2P, PILoRA and InfLoRA."""

import pytest
import torch

from secure_fcil.config_file import load_config
from secure_fcil.errors import ConfigError
from secure_fcil.federation.experiment import prepare
from secure_fcil.methods.baselines import inflora, pilora
from secure_fcil.methods.interface import Totals
from tests.methods.baselines.trace import Trace
from tests.support import TRANSFORMERS, blobs, config, experiment

TWO = {"tasks": {"count": 2}, "split__scheme": "iid"}


@pytest.mark.parametrize("method", sorted(TRANSFORMERS))
def test_features_and_too_many_blocks_are_refused(method):
    settings = load_config(config(method), {"model": {}}, train="memory")
    with pytest.raises(ConfigError, match="works on tokens"):
        prepare(settings, train=blobs())
    with pytest.raises(ConfigError, match="only 2"):
        experiment(config(method, method__blocks=3))


def test_l2p_sends_no_backbone_and_trains_only_the_prompts_that_an_input_picks():
    trace = Trace("l2p", **TWO, method__chosen=2)
    trip, x = trace.rounds(0)[1], trace.records(0)[0]
    assert {name.partition(".")[0] for name in trip.uploads[0]} == {
        "prompts",
        "keys",
        "head",
        "share of records",
    }
    fit = trace.fitted(trip)
    chosen = fit.model.choose(fit.model.features(x))
    assert len(chosen.sort().values.unique(dim=0)) > 1
    gradients = fit.gradients(fit.loss(fit.encode(x[:1]), trace.records(0)[1][:1])[0])
    for name in ("prompts.weight", "keys.weight"):
        assert gradients[name].any(1).nonzero()[:, 0].tolist() == sorted(chosen[0].tolist())


def test_pilora_gives_a_far_prototype_the_least_weight_whatever_its_records():
    trace = Trace("pilora", **TWO)
    trip = trace.rounds(0)[1]
    sent = [dict(upload) for upload in trip.uploads]
    sent[0] |= {pilora.PROTOTYPES: sent[0][pilora.PROTOTYPES] + 10, "share of records": torch.tensor(0.99)}
    after = trace.method.combine(trip.exchange, trip.before, Totals(None, 3, {}, dict(enumerate(sent))))
    assert (after[pilora.PROTOTYPES] - trip.before[pilora.PROTOTYPES]).abs().max() < 0.2
    assert torch.equal(
        pilora.prototype_weights(torch.ones(4, 2, 3), torch.ones(4, 2, 3)), torch.full((4, 2), 0.25)
    )


def test_pilora_keeps_old_factors_and_makes_new_ones_orthogonal_to_them():
    def overlap(weight):
        trace = Trace("pilora", **TWO, method__orthogonality_weight=weight, method__epochs=6)
        layer = trace.method.layers[0]
        for old, new in (("old_down", "down.weight"), ("old_up", "up.weight")):
            assert torch.equal(trace.final[f"{layer}.{old}"], trace.end(0).after[f"{layer}.{new}"])
        return (trace.final[f"{layer}.old_down"] @ trace.final[f"{layer}.down.weight"].T).abs().sum()

    assert overlap(0.5) < overlap(0.0) / 2


@torch.no_grad()
def test_inflora_leaves_the_used_directions_alone():
    with torch.enable_grad():
        trace = Trace("inflora", **TWO, method__energy=0.8, method__rank=4)
    used, layer = trace.end(0).after[f"{inflora.USED}0"], trace.method.layers[1]
    downs = [trip.after[f"{layer}.down.weight"] for trip in trace.rounds(1)]
    assert 0 < len(used) < 28
    assert torch.equal(*downs)
    assert (downs[0] @ used.T).abs().max() < 1e-5
    old, new = (trace.method.network(task, trace.end(task).after).get_submodule(layer) for task in (0, 1))
    torch.testing.assert_close(old(used), new(used))
    assert not torch.allclose(old(downs[0]), new(downs[0]))
