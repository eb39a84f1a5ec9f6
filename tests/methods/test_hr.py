"""HR's centroids, memory and replay."""

import json

import numpy as np
import pytest
import torch

import secure_fcil
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.run_directory import RunDirectory
from secure_fcil.methods.hr.centroids import place
from secure_fcil.methods.hr.memory import Memory, exemplar_bytes, store
from secure_fcil.privacy.releases import Encodings
from secure_fcil.transport.codec import from_blocks
from tests.support import blobs, config, experiment, final_state, run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def settings(**sections):
    return config("hr", privacy__encryption=False, **sections)


def final_local(out, client="client-1"):
    directory = RunDirectory(out, json.loads((out / "run.json").read_text())["run"], False)
    with open_store(directory.store(client), directory.run) as kept:
        return from_blocks(kept.local_before(10**6))


@pytest.mark.parametrize("start", [0.0, 0.3, 1.5])
def test_a_pair_rests_at_the_lennard_jones_distance(start):
    sigma = 5.0
    starts = torch.tensor([[0.0, 0.0, 0.0], [start * sigma, 0.0, 0.0]])
    rest = torch.pdist(place(torch.zeros(0, 3), starts, spacing=2 ** (1 / 6) * sigma)).double()
    assert rest.item() == pytest.approx(2 ** (1 / 6) * sigma, rel=1e-4)
    energies = [(sigma / r) ** 12 - (sigma / r) ** 6 for r in (0.99 * rest, rest, 1.01 * rest)]
    assert energies[1] < min(energies[0], energies[2])


@pytest.mark.parametrize("coulomb", [False, True])
def test_new_centroids_part_and_old_ones_stay(coulomb):
    old = place(torch.zeros(0, 16), 0.1 * torch.randn(4, 16), spacing=2.0, coulomb=coulomb)
    centroids = place(old, old[:3], spacing=2.0, coulomb=coulomb)
    assert torch.equal(centroids[:4], old)
    assert torch.pdist(centroids).min() > 1.98
    assert coulomb or torch.pdist(centroids).max() < 2.02
    assert torch.equal(place(centroids, old[:0], spacing=2.0, coulomb=coulomb), centroids)


def test_later_tasks_leave_the_first_ones_centroids_alone(tmp_path):
    for name, order in (("first", [1]), ("all", [1, 2, 3, 1])):
        run(settings(tasks__order=order, split__clients=1), tmp_path / name)
    first, last = (final_state(tmp_path / name)["centroids"] for name in ("first", "all"))
    assert (len(first), len(last)) == (3, 6)
    assert torch.equal(last[:3], first)


@pytest.mark.parametrize(("exemplars", "values"), [("latent", 5), ("raw", 12)])
def test_the_memory_fills_its_budget_evenly_and_no_further(exemplars, values, tmp_path):
    budget = 6 * 7 * exemplar_bytes(values) + 3
    keys = {"method__latent": 5, "method__exemplars": exemplars, "method__memory_bytes": budget}
    run(settings(split__clients=1, **keys), tmp_path)
    local = final_local(tmp_path)
    assert local["codes"].shape == (42, values)
    assert local["labels"].bincount().tolist() == [7] * 6
    assert local["codes"].nbytes + local["labels"].nbytes == budget - 3


def test_a_budget_below_one_code_for_each_class_is_refused():
    with pytest.raises(ConfigError, match=r"memory_bytes = 83.*Raise it to 84"):
        experiment(settings(method__latent=5, method__memory_bytes=83))


def test_codes_beyond_half_precision_stay_finite():
    store(local := {}, [Memory(torch.tensor([[1e9, -1e9]]), torch.tensor([0]))], 1)
    assert local["codes"].isfinite().all()


def crescents(seed):
    """Each class is two opposite clusters, so its mean says little and stored codes say much."""
    x, y = blobs(per_class=120, seed=seed)
    return x * np.where(np.arange(len(y)) % 3, 1, -1)[:, None].astype(np.float32), y


def overlapping(seed):
    """Classes that overlap, so that one which a client never meets is easily overwritten."""
    x, y = blobs(per_class=120, seed=seed)
    return x + np.random.default_rng(seed).normal(scale=2, size=x.shape).astype(np.float32), y


def skewed_accuracy(data, seed, **keys):
    split = {"clients": 4, "scheme": "quantity", "alpha": 1}
    method = {"name": "hr", "batch_size": 16, "replay_batch_size": 16, "hidden": 32} | keys
    settings = {
        "seed": seed,
        "tasks": {"count": 3},
        "split": split,
        "method": method,
        "privacy": {"encryption": False},
    }
    result = secure_fcil.run(settings, train=data(0), test=data(1), in_process=True)
    assert None not in (result.local_forgetting, result.global_forgetting)
    return result.last_accuracy


@pytest.mark.parametrize(
    ("data", "ablation"), [(crescents, {"exemplars": "none"}), (overlapping, {"global_replay": False})]
)
def test_each_kind_of_replay_raises_accuracy_under_quantity_skew(data, ablation):
    assert skewed_accuracy(data, 2) > skewed_accuracy(data, 2, **ablation) + 0.01


def test_without_clipping_both_kinds_of_replay_help_on_the_same_data():
    keys = {"rounds": 3, "max_gradient_norm": 1e9}
    both = skewed_accuracy(crescents, 42, **keys)
    assert both > skewed_accuracy(crescents, 42, exemplars="none", **keys) + 0.03
    assert both > skewed_accuracy(crescents, 42, global_replay=False, **keys) + 0.03


def test_stored_codes_are_the_encoders_plus_the_noise_that_dfil_needs(tmp_path):
    x, y = blobs(per_class=1, classes=2)
    copies = np.repeat(x, 150, axis=0) + np.linspace(0, 1e-3, 300, dtype=np.float32)[:, None], y.repeat(150)
    deviations, spent = {}, {}
    for dfil in ("off", 1.0, 0.01):
        chosen = settings(tasks={"count": 1}, split__clients=1, privacy__dfil=dfil)
        spent[dfil] = run(chosen, tmp_path / str(dfil), copies, copies).dfil_spent
        local, method = final_local(tmp_path / str(dfil)), experiment(chosen, copies, copies).program.method
        clean = method.encoder(final_state(tmp_path / str(dfil)))(torch.from_numpy(x))
        deviations[dfil] = (local["codes"] - clean[local["labels"]]).std().item()
    assert spent["off"] is None
    assert 0.7 < spent[1.0] <= 1
    assert 0.007 < spent[0.01] <= 0.01
    assert deviations["off"] < 1e-3 < deviations[1.0] / 10
    assert deviations[0.01] / deviations[1.0] == pytest.approx(10, rel=0.15)


def test_under_dp_no_codes_are_stored_and_centroids_keep_old_classes(tmp_path):
    chosen = settings(privacy__epsilon=8.0, split__scheme="iid")
    reads = [release for exchange in experiment(chosen).program.exchanges for release in exchange.reads]
    assert not any(isinstance(release, Encodings) for release in reads)
    result = run(chosen, tmp_path, blobs(per_class=300))
    assert "codes" not in final_local(tmp_path)
    assert result.accuracy_matrix[-1][0] > 0.8


@pytest.mark.parametrize("keys", [{"privacy__epsilon": 8.0}, {"method__exemplars": "none"}])
def test_dfil_is_refused_where_no_codes_are_stored(keys):
    with pytest.raises(PrivacyError, match="would protect nothing"):
        experiment(settings(privacy__dfil=1.0, **keys))


@pytest.mark.parametrize(("frozen", "shape"), [(False, (2, 7, 5)), (True, (16,))])
def test_a_cnn_decodes_to_pixels_unless_it_is_frozen(frozen, shape, tmp_path):
    x, y = blobs(per_class=20, width=70)
    images = (1 / (1 + np.exp(-x))).reshape(-1, 2, 7, 5), y
    chosen = settings(model={"backbone": "cnn", "width": 4, "frozen": frozen}, split__clients=1)
    assert run(chosen, tmp_path, images, images).accuracy_curve[0] > 0.9
    model = experiment(chosen, images, images).program.method.autoencoder(final_state(tmp_path))
    codes = final_local(tmp_path)["codes"].float()
    assert model.decode(codes).shape == (120, *shape)
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in model.generator.modules()) != frozen


def test_a_table_with_mixed_units_and_a_category(tmp_path):
    x, y = blobs(per_class=60, classes=4, width=5)
    rows = [
        f"{a * 1e4},{b / 1e3},{c + 2000},{d},{e},{'north' if index % 2 else 'south'},class {label}"
        for index, ((a, b, c, d, e), label) in enumerate(zip(x.tolist(), y, strict=True))
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["a,b,c,d,e,ward,outcome", *rows]))
    fields = {"data": {"train": str(path), "label": "outcome"}, "tasks": {"count": 2}}
    result = secure_fcil.run(fields | {"method": {"name": "hr"}, "privacy": {"dfil": 10.0}}, in_process=True)
    assert min(result.accuracy_matrix[-1]) > 0.8
    assert result.dfil_spent <= 10


def test_no_step_is_longer_than_the_clipped_gradient_allows(tmp_path):
    keys = {"rounds": 1, "epochs": 1, "batch_size": 1000, "align": False, "reconstruction_weight": 1e6}
    settings = config("hr", tasks={"count": 1}, **{f"method__{key}": value for key, value in keys.items()})
    run(settings, tmp_path)
    before, after = experiment(settings).program.initial_state(), final_state(tmp_path)
    moved = torch.cat([(after[name] - before[name]).flatten() for name in before if name != "centroids"])
    assert 0 < moved.norm() <= 3 * 0.03 * 1.001
