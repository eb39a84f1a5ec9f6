"""FedAvg and FedProK."""

import numpy as np
import pytest
import torch
from torch import nn

import secure_fcil
from secure_fcil.errors import UploadError
from secure_fcil.methods.class_sums import ClassSums
from secure_fcil.methods.features import UnitFeatures
from tests.support import blobs, config, experiment, final_state, run

ONE_STEP = {"method__rounds": 1, "method__epochs": 1, "method__batch_size": 10_000, "tasks": {"count": 1}}


def digits(**method):
    settings = {"data": {"train": "digits"}, "tasks": {"count": 5}, "method": method}
    return secure_fcil.run(settings, in_process=True)


def test_fedavg_weights_clients_by_their_records(tmp_path):
    # One full-batch step, averaged by record counts, is one step on the pooled data.
    settings = config("fedavg", split__beta=0.1, split__clients=5, method__learning_rate=0.5, **ONE_STEP)
    run(settings, tmp_path)
    x, y = map(torch.from_numpy, blobs())
    features = UnitFeatures(experiment(settings).program.context)(x)
    expected = 0.5 * 16 * (torch.eye(6)[y] - 1 / 6).T @ features / len(y)
    torch.testing.assert_close(final_state(tmp_path)["head.weight"], expected, rtol=0, atol=1e-5)


def test_fedavg_forgets_and_feature_translation_is_what_stops_it():
    fedavg, fedprok, untranslated = (
        digits(name="fedavg"),
        digits(name="fedprok"),
        digits(name="fedprok", translations=0),
    )
    assert fedavg.accuracy_matrix[0][0] > 0.95
    assert fedavg.last_accuracy < 0.35
    assert fedavg.forgetting > 0.7
    assert fedprok.last_accuracy > 0.9
    assert untranslated.last_accuracy < fedprok.last_accuracy - 0.1


def test_fused_prototypes_are_the_pooled_class_means_even_when_a_task_returns(tmp_path):
    settings = config("fedprok", tasks__order=[1, 2, 1, 3], split__beta=0.1)
    run(settings, tmp_path)
    x, y = blobs()
    features = UnitFeatures(experiment(settings).program.context)(torch.from_numpy(x))
    sums = ClassSums.of(final_state(tmp_path))
    torch.testing.assert_close(
        sums.means(), torch.stack([features[y == c].mean(0) for c in range(6)]), rtol=0, atol=1e-5
    )
    assert sums.counts.tolist() == [40] * 6


def test_fedprok_uploads_its_backbone_in_the_first_task_only():
    program = experiment(config("fedprok", model={"backbone": "mlp", "width": 8})).program
    sending = {e.task for e in program.exchanges if any(name.startswith("features.") for name in e.uploads)}
    assert sending == {0}


@pytest.mark.parametrize("method", ["fedavg", "fedprok"])
def test_a_users_module_is_trained_as_a_copy_with_its_frozen_layers_left_out(method, tmp_path):
    model = nn.Sequential(
        nn.Linear(12, 16).requires_grad_(False), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()
    )
    before = model[1].weight.clone()
    result = run(config(method, split__scheme="iid"), tmp_path, model=model)
    state = final_state(tmp_path)
    assert result.accuracy_curve[0] > 0.9
    assert torch.equal(model[1].weight, before)
    assert not torch.equal(state["features.backbone.1.weight"], before)
    assert state["features.backbone.2.running_mean"].any()
    assert "features.backbone.0.weight" not in state


def test_a_diverged_update_is_not_sent_and_the_fix_is_named():
    with pytest.raises(UploadError, match=r"not sent.*method\.learning_rate"):
        run(config("fedavg", method__learning_rate=1e6))


def test_a_declared_class_without_records_is_never_predicted():
    x, y = blobs()
    kept = y != 4
    settings = config("fedprok", data__classes=list(range(6)))
    assert run(settings, None, (x[kept], y[kept]), (x[kept], y[kept])).last_accuracy > 0.95
    assert np.isclose(run(settings, None, (x[kept], y[kept])).last_accuracy, 5 / 6, atol=0.03)
