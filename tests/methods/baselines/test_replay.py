"""The signatures of REMIND, REMIND+ and i-CTRL."""

import numpy as np
import pytest
import torch

from secure_fcil.methods import quantiser, streaming
from secure_fcil.methods.baselines import ictrl, remind_plus
from secure_fcil.models.seeding import seeded
from tests.methods.baselines.trace import MLP, Trace
from tests.support import blobs

X, Y = blobs(per_class=20, width=64)
IMAGES = (1 / (1 + np.exp(-X))).reshape(-1, 1, 8, 8), Y
CNN = {"model": {"backbone": "cnn", "width": 8}, "split__clients": 1}


def changed(trace):
    first = trace.end(0).after
    return {name for name in first if not torch.equal(first[name], trace.final[name])} - {"records"}


def layers(names):
    return {int(name.split(".")[2]) for name in names if name.startswith("features")}


def test_remind_stores_bytes_freezes_what_made_them_and_steps_once_a_record():
    trace = Trace("remind", IMAGES, **CNN, method__memory=50)
    local = trace.end(2).locals[0]
    assert (local[streaming.CODES].dtype, local[streaming.CODES].shape) == (torch.uint8, (50, 1, 32))
    assert set(local[streaming.LABELS].bincount().tolist()) == {8, 9}
    assert layers(changed(trace)) == {13}
    assert streaming.CODEBOOKS not in changed(trace)
    (trip,), steps = trace.rounds(2), []
    step = trace.step(trip)
    fit = step.data.fit
    step.data.fit = lambda *given, **options: fit(*given, **options, after_step=lambda: steps.append(1))
    trace.method.upload(step)
    assert len(steps) == len(trace.records(2)[1]) == 40


def test_eviction_hits_the_largest_class():
    labels = torch.tensor([0] * 3 + [1] * 10 + [2] * 5)
    assert labels[streaming.survivors(labels, 14)].bincount().tolist() == [3, 6, 5]


def test_k_means_from_sums_lowers_the_error_of_the_codes():
    with seeded(0, torch.device("cpu")):
        features, codebooks, errors = 5 + torch.randn(600, 7, 2, 2), torch.zeros(3, quantiser.ENTRIES, 3), []
        for _ in range(5):
            codebooks = quantiser.refitted(
                codebooks, quantiser.cluster_terms(features, codebooks).sum(0).view(3, -1, 5)
            )
            errors.append(
                (quantiser.decode(quantiser.encode(features, codebooks), codebooks, (7, 2, 2)) - features)
                .square()
                .mean()
            )
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < features.var() / 10


def test_remind_plus_trains_more_layers_behind_its_decoder(monkeypatch):
    trace = Trace("remind-plus", IMAGES, **CNN, method__channels=4)
    assert layers(changed(trace)) == {4, 5, 8, 9, 13}
    assert trace.end(2).locals[0][streaming.CODES].shape == (120, 16, 1)
    (trip,), up = trace.rounds(2), f"{remind_plus.AUTOENCODER}.1.weight"
    assert not torch.allclose(
        trace.upload(trip)["head.weight"], trace.upload(trip, **{up: -trip.before[up]})["head.weight"]
    )
    monkeypatch.setattr(remind_plus, "_RECONSTRUCTION", 0.0)
    fit = trace.fitted(trace.rounds(0)[-1])
    assert fit.gradients(fit.loss(*trace.records(0)).mean())["0.weight"].any()


def test_coding_rates_tell_sets_apart():
    codes, labels = torch.eye(4)[[0, 0, 1, 1]], torch.tensor([0, 0, 1, 1])
    assert float(ictrl.rate_distance(codes[None], codes[None])) == pytest.approx(0, abs=1e-6)
    assert float(ictrl.rate_reduction(codes, labels)) == pytest.approx(np.log(3) - np.log(5) / 2)


def test_ictrl_makes_classes_orthogonal_with_no_head_and_a_memory_of_fixed_size():
    keys = {"model": MLP, "split__clients": 1, "tasks": {"count": 2}}
    trace, (x, y) = Trace("ictrl", **keys, method__epochs=20), map(torch.from_numpy, blobs(classes=3))

    def overlap(state):
        codes = trace.method.network(0, state)(x)
        return (codes @ codes.T)[y[:, None] != y].abs().mean()

    assert overlap(trace.end(0).after) < overlap(trace.trips[0].before) / 2
    assert not [name for name in trace.final if name.startswith("head")]
    fewer = Trace("ictrl", blobs(per_class=10), **keys)
    assert {name: value.shape for name, value in fewer.final.items()} == {
        name: value.shape for name, value in trace.final.items()
    }
    assert trace.end(1).locals[0].keys() == {"records"}
