"""TagFed: sub-networks that no other task disturbs, what it uploads, and what the server's models add."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import secure_fcil
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.federation.shard import Steward
from secure_fcil.methods.tagfed import TagFed
from secure_fcil.methods.tagfed.groups import ABSENT, group_of, spread
from secure_fcil.methods.tagfed.losses import ClientLoss
from secure_fcil.methods.tagfed.network import Blueprint
from secure_fcil.methods.tagfed.tracing import SubNetwork
from secure_fcil.privacy.dfil import exact_traces
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.progress import Display
from tests.support import assert_same, blobs, config, experiment, run

MLP = {"backbone": "mlp", "width": 24}
X = torch.from_numpy(blobs(seed=1)[0])


def settings(order=(1, 2, 3), **sections):
    tasks = {"count": 3, "order": list(order)}
    return config("tagfed", **{"tasks": tasks, "model": MLP, "split__clients": 1} | sections)


@dataclass
class Step:
    """What a lone client and the server hold after a step, and the client's last upload of rows."""

    method: TagFed
    index: int
    state: dict
    local: dict
    sent: dict

    def model(self):
        return self.method.personal_predictor(self.index, self.state, self.local, 0).eval()

    def scores(self):
        with torch.no_grad():
            return self.model()(X)


def steps(chosen, **options):
    prepared = experiment(chosen, **options)
    program, (shard,) = prepared.program, prepared.shards(Display())
    state, local, found, sent = program.initial_state(), {}, {}, {}
    with closing(sqlite3.connect(":memory:")) as database:
        Ledger.create(database)
        steward = Steward(program, "client-1", shard, database)
        for index, exchange in enumerate(program.exchanges):
            with program.computing(index):
                rows = program.method.client_step(exchange, state, steward.handle(index, state), local)
            state = program.next_state(index, state, {}.__getitem__, {0: rows})
            sent = rows if "features" in rows else sent
            kept = {name: value.clone() for name, value in local.items()}
            found[exchange.task] = Step(program.method, exchange.task, state, kept, sent | {"last": rows})
    return list(found.values())


def with_batch_norm():
    return nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 16), nn.ReLU())


@pytest.mark.parametrize("dfil", ["off", 10.0])
@pytest.mark.parametrize("model", [None, with_batch_norm], ids=["mlp", "batch norm"])
def test_neither_a_new_task_nor_a_revisit_changes_another_tasks_outputs(model, dfil):
    chosen = settings([1, 2, 3, 1, 2], privacy__dfil=dfil, **({"model": {}} if model else {}))
    scores = [step.scores() for step in steps(chosen, model=model and model())]
    for before, after, trained in zip(scores, scores[1:], [1, 2, 0, 1], strict=False):
        for task in range(before.shape[1] // 2):
            columns = slice(2 * task, 2 * task + 2)
            assert torch.equal(before[:, columns], after[:, columns]) == (task != trained)


def test_without_tracing_a_new_task_changes_the_others():
    first, second = steps(settings([1, 2], method__tracing=False))
    assert not torch.allclose(first.scores(), second.scores()[:, :2], atol=1e-3)
    assert not [name for name in second.local if name.startswith(("owner", "mask"))]


@pytest.mark.parametrize(("capacity", "shares"), [({}, [0, 8, 8, 8]), ({"method__capacity": 4}, [6] * 4)])
def test_tasks_own_equal_shares_and_a_revisit_takes_no_more(capacity, shares):
    *_, third, revisit = steps(settings([1, 2, 3, 1], method__rounds=2, **capacity))
    owners = {name: tags for name, tags in third.local.items() if name.startswith("owner/")}
    assert len(owners) == 2
    for name, tags in owners.items():
        assert (tags.flatten().long().bincount() * 24 / tags.numel()).tolist() == shares
        assert torch.equal(tags, revisit.local[name])
        base, latest = (name.replace("owner", copy) for copy in ("base", "latest"))
        assert torch.equal(third.local[base], revisit.local[base])
        assert (tags[third.local[latest] != revisit.local[latest]]).unique().tolist() == [1]


def test_pruning_keeps_the_largest_weights_on_a_cubic_ramp():
    method = experiment(settings()).program.method
    network, local = Blueprint(method.settings, method.context).network((0, 1)), {}
    initial = network.get_parameter("encoder.lower.1.weight").detach().abs()
    sub = SubNetwork(network, local, 1, tracing=True)
    sub.begin()
    for progress, count in [(0.5, 96 + 192 // 8), (1.0, 96)]:
        sub.prune(progress, 3)
        own = local["owner/encoder.lower.1.weight"] == 1
        assert own.sum() == count
        assert initial[own].min() >= initial[~own].max()


def test_a_mask_learns_to_drop_some_earlier_weights():
    _, second = steps(settings([1, 2], method__mask_learning_rate=0.05))
    name = "encoder.lower.1.weight"
    earlier, used = second.local[f"owner/{name}"] == 1, second.model().tasks[1].network.get_parameter(name)
    assert 0.05 < (used[earlier] == 0).float().mean() < 0.95
    kept = earlier & (used != 0)
    assert torch.equal(used[kept], second.local[f"base/{name}"][kept])


def test_too_little_capacity_is_refused():
    with pytest.raises(ConfigError, match=r"method\.capacity = 2 .* 3 different tasks"):
        experiment(settings(method__capacity=2))


def test_uploaded_logits_come_from_the_noised_features(monkeypatch):
    networks, real = [], TagFed._upload
    monkeypatch.setattr(TagFed, "_upload", lambda *given: (networks.append(given[2]), real(*given))[1])
    zeros = np.zeros((240, 12), np.float32), blobs()[1]
    chosen = settings([1], privacy__dfil=1.0, method__records_per_class=25, method__compression=5)
    (step,) = steps(chosen, train=zeros)
    features = step.sent["features"]
    assert features.shape == (50, 5)
    assert step.sent["labels"].bincount().tolist() == [25, 25]
    assert torch.allclose(step.sent["logits"], networks[0].classifier(features), atol=1e-5)
    # The records are equal, so all of the spread is noise.
    needed = (exact_traces(networks[0].encoder, torch.zeros(1, 12)) / 12).sqrt()
    assert 0.8 < features.var(0).mean().sqrt() / needed < 1.4
    assert [len(values) for values in step.sent["last"].values()] == [0]


def test_the_broadcast_state_holds_nothing_for_single_records():
    (few,), (many,) = (steps(settings([1]), train=blobs(per_class=count)) for count in (40, 70))
    assert {name: value.shape for name, value in few.state.items()} == {
        name: value.shape for name, value in many.state.items()
    }
    assert not spread(torch.randn(63, 32))


def test_each_client_spends_its_own_dfil_over_all_visits():
    privacy = {"dfil": 1.0, "dfil_scope": "release", "dfil_by_client": {"client-2": 0.01}}
    chosen = settings([1, 2, 1], split={"clients": 2, "scheme": "iid"}, method__rounds=2, privacy=privacy)
    first, second = (client.dfil_spent for client in run(chosen).clients)
    assert 2 < first <= 4 == secure_fcil.plan(chosen, train=blobs(), test=blobs()).dfil
    assert 0.02 < second <= 0.04


def test_it_does_not_run_without_a_stated_dfil():
    with pytest.raises(PrivacyError, match="'features', 'logits', 'labels' for every record"):
        run({"tasks": {"count": 3}, "method": {"name": "tagfed"}})


def test_noise_aware_training_adds_noise_of_a_releases_size_that_the_encoder_can_lower():
    method = experiment(settings(model={}, method__compression=12)).program.method
    network, seen = Blueprint(method.settings, method.context).network((0, 1)), []
    teacher = nn.Linear(12, 2)
    teacher.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    torch.manual_seed(0)
    # The encoder is orthogonal, so a release at this dFIL has noise of 10, and training twice that.
    loss = ClientLoss(network, teacher, torch.zeros(2), 0.01, method.settings)
    loss(torch.zeros(400, 12), torch.zeros(400, dtype=torch.long)).mean().backward()
    noised = seen[0].any(dim=1)
    assert 160 < noised.sum() < 240
    assert seen[0][noised].std().item() == pytest.approx(20, rel=0.05)
    weight = network.encoder.compress.weight
    assert (weight.grad * weight).sum() > 0


def test_clients_learn_the_classes_that_they_lack_from_the_server():
    skewed = {"split": {"clients": 2, "scheme": "quantity", "alpha": 1}, "method__server_epochs": 20}
    together = run(settings(privacy__dfil=10.0, **skewed))
    alone = run(settings(method__aggregation=False, **skewed))
    assert together.task_aware_accuracy > 0.9
    assert alone.task_aware_accuracy < 0.7
    assert alone.bytes_up < together.bytes_up / 10


def test_the_clients_logits_teach_the_server_and_the_servers_teach_the_client():
    # With no weight on the labels, the server's model can only copy the client's logits.
    only = {"method__distillation": 1.0, "method__alignment": 0.0, "method__server_epochs": 20}
    (step,) = steps(settings([1], method__epochs=10, **only))
    task, x, y = step.model().tasks[0], X[:80], torch.arange(80) // 40
    assert (task.server(task.network.encoder(x)).argmax(1) == y).float().mean() > 0.95

    teacher = nn.Linear(32, 2)
    teacher.load_state_dict({"weight": torch.zeros(2, 32), "bias": torch.tensor([-9.0, 9.0])})
    ClientLoss(task.network, teacher, torch.zeros(2), None, step.method.settings)(x, 0 * y).mean().backward()
    first, second = task.network.classifier.head.bias.grad
    assert first > 0 > second


def test_grouping_by_logits_finds_the_returning_task():
    by_task, by_logits = (
        steps(settings([1, 2, 1], method__grouping=rule))[-1] for rule in ("task", "logits")
    )
    assert by_logits.sent["logits"].shape[1] == 4
    assert_same(by_task.state, by_logits.state)
    overlapping = [[0, 1], [0, 1, 2], [2]]
    rows = [[9.0, -9.0, ABSENT], [9.0, -9.0, -9.0], [ABSENT, ABSENT, 0.0]]
    assert [group_of(torch.tensor([row]), overlapping) for row in rows] == [0, 1, 2]


@pytest.mark.parametrize(("inference", "least"), [("distance", 0.9), ("confidence", 1 / 3)])
def test_the_task_is_inferred_and_each_keeps_its_own_order(inference, least):
    last = steps(settings(method__inference=inference, method__epochs=5))[-1]
    scores = last.scores()
    assert (scores.argmax(1) == torch.arange(240) // 40).float().mean() > least
    for task in last.model().tasks:
        assert torch.equal(scores[:, task.columns].argmax(1), task(X)[1].argmax(1))


@pytest.mark.parametrize(
    "scenario",
    [
        {"split__clients": 3, "federation__clients_per_round": 1, "split__scheme": "iid"},
        {"split": {"clients": 2, "scheme": "asynchronous"}, "method__grouping": "logits"},
        {"model": {}, "method__compression": 0},
        {"model": MLP | {"frozen": True}},
    ],
    ids=["sampled", "asynchronous", "no backbone or compression", "frozen"],
)
def test_it_learns_with_noise_in_other_scenarios(scenario):
    chosen = settings(privacy__dfil=100.0, method__server_epochs=20, method__epochs=4, **scenario)
    assert run(chosen).task_aware_accuracy > 0.8


def test_a_table_works_without_encryption(tmp_path):
    x, y = blobs(width=4)
    lines = [",".join(map(str, [*(1000 * row), label])) for row, label in zip(x, y, strict=True)]
    (table := tmp_path / "table.csv").write_text("\n".join(["a,b,c,d,y", *lines]))
    chosen = settings(privacy={"dfil": 100.0, "encryption": False}, model={})
    result = secure_fcil.run(chosen, overrides={"data.train": str(table), "data.label": "y"}, in_process=True)
    assert result.task_aware_accuracy > 0.8


@pytest.mark.parametrize(
    ("backbone", "method", "shape"),
    [
        ("cnn", {}, (4, 16, 16)),
        ("cnn", {"method__cut": 2, "method__compression": 0}, (8, 8, 8)),
        ("resnet18", {"method__cut": 5, "method__compression": 2}, (2, 16, 16)),
        ("cnn", {"method__cut": 9}, (32,)),
    ],
)
def test_the_cut_and_the_compression_set_the_shape_of_the_upload(backbone, method, shape):
    images = np.zeros((6, 3, 32, 32), np.float32), np.arange(6)
    prepared = experiment(settings(model={"backbone": backbone, "width": 4}, **method), images, images)
    assert prepared.program.exchanges[0].uploads["features"].shape == shape


def test_a_kink_before_the_noise_is_refused():
    model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 16))
    with pytest.raises(PrivacyError, match="ReLU"):
        run(settings(privacy__dfil=1.0, model={}), model=model)
