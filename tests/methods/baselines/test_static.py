"""The signatures of FedProx, FedNova and Joint, and that no baseline is FedAvg under another name."""

import pytest
import torch

from secure_fcil.methods.baselines.fednova import STEPS
from tests.methods.baselines.trace import MLP, Trace, flat
from tests.support import BASELINES, TRANSFORMERS, assert_same, blobs, config, run

ONE_ROUND = {"tasks": {"count": 1}, "method__rounds": 1, "method__momentum": 0.0}
HEAD = ["head.weight", "head.bias"]


@pytest.mark.parametrize("method", [name for name in BASELINES if name not in TRANSFORMERS])
def test_it_is_not_fedavg(method):
    keys = {"model": MLP, "method__batch_size": 8}
    traces, x = (Trace(method, **keys), Trace("fedavg", **keys)), torch.from_numpy(blobs(seed=1)[0])
    models = [
        t.method.predictor(2, t.final) or t.method.personal_predictor(2, t.final, t.end(2).locals[0], 0)
        for t in traces
    ]
    assert not torch.allclose(models[0](x), models[1](x), atol=1e-4)


def test_fedprox_without_mu_is_fedavg():
    assert_same(Trace("fedprox", model=MLP, method__mu=0.0).final, Trace("fedavg", model=MLP).final)


def test_fedprox_differs_after_two_steps_by_the_first_gradient():
    keys = ONE_ROUND | {"split__clients": 1, "method__batch_size": 1000, "method__learning_rate": 0.02}
    gradient = flat(Trace("fedavg", **keys, method__epochs=1).final, HEAD) / -0.02
    proximal, plain = Trace("fedprox", **keys, method__mu=3.0), Trace("fedavg", **keys)
    torch.testing.assert_close(
        flat(proximal.final, HEAD) - flat(plain.final, HEAD), 0.02**2 * 3 * gradient, atol=1e-7, rtol=1e-3
    )


def test_fednova_with_equal_steps_is_fedavg():
    keys = {"model": MLP, "method__batch_size": 1000, "split__scheme": "iid"}
    torch.testing.assert_close(Trace("fednova", **keys).final, Trace("fedavg", **keys).final)


def test_fednova_counts_momentum_in_the_steps():
    (trip,) = Trace(
        "fednova", **ONE_ROUND | {"method__momentum": 0.5}, split__clients=1, method__batch_size=1000
    ).rounds(0)
    assert float(trip.uploads[0][STEPS]) == 1 + 1.5


@pytest.mark.parametrize(("method", "expected"), [("fednova", 1 / 2), ("fedavg", 20 / 21)])
def test_on_quadratics_only_fednova_ignores_the_step_counts(method, expected):
    class Quadratic:
        """Client k takes its steps on |bias - k|^2 / 2."""

        def __init__(self, client):
            self.client = client

        @torch.no_grad()
        def fit(self, release, model, loss, *, count, after_step=lambda: None):
            for _ in range((1, 20)[self.client]):
                model.head.bias -= 0.002 * (model.head.bias - self.client)
                after_step()

    trace = Trace(method, **ONE_ROUND, split__clients=2, split__scheme="iid")
    (trip,) = trace.rounds(0)
    state, method = trip.before, trace.method
    for _ in range(300):
        sent = [method.upload(trace.step(trip, client, Quadratic(client), **state)) for client in (0, 1)]
        state = trace.program.next_state(
            1, state, lambda name, sent=sent: sum(each[name].double() for each in sent)
        )
    assert float(state["head.bias"][0]) == pytest.approx(expected, abs=0.02)


def test_joint_trains_on_the_union_whatever_the_order():
    keys = {"split__clients": 1, "model": MLP}
    first = Trace("joint", tasks={"classes": [[0, 1], [2, 3], [4, 5]]}, **keys)
    second = Trace("joint", tasks={"classes": [[4, 5], [2, 3], [0, 1]]}, **keys)
    assert [float(first.end(task).after["records"]) for task in range(3)] == [80, 160, 240]
    torch.testing.assert_close(first.final["head.weight"][[4, 5, 2, 3, 0, 1]], second.final["head.weight"])


def test_joint_charges_a_record_for_every_task_that_reads_it():
    result = run(config("joint", privacy__epsilon=3.0))
    assert 2.9 < result.epsilon <= 3
    assert not result.notes
    lives = Trace("joint").program.lives()
    assert sorted(max(life.values()) for life in lives) == [2, 4, 6]
