import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from secure_fcil.errors import ConfigError
from secure_fcil.methods import ridge
from secure_fcil.methods.class_sums import ClassSums
from tests.support import blobs, config, experiment, final_state, run

SCENARIOS = {
    "iid": {"split__scheme": "iid", "split__clients": 1},
    "dirichlet": {"split__beta": 0.05, "split__clients": 7},
    "quantity": {"split__scheme": "quantity", "split__alpha": 1},
    "reordered": {"tasks__order": [3, 1, 2]},
    "returning": {"tasks__order": [2, 1, 2, 3, 1]},
    "returning with new records": {"tasks__order": [2, 1, 2, 3, 1], "tasks__returning": "new"},
    "asynchronous": {"split__scheme": "asynchronous", "split__clients": 2, "tasks": {"count": 2}},
    "sampled": {"federation__clients_per_round": 1},
}


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("random_features", [0, 96])
def test_it_equals_ridge_regression_on_the_pooled_data(scenario, random_features, tmp_path):
    x, y = data = blobs(width=64)
    settings = config(method__random_features=random_features, method__ridge=0.3, **SCENARIOS[scenario])
    run(settings, tmp_path, data, data)
    state, method = final_state(tmp_path), experiment(settings, data, data).program.method
    last = len(method.context.curriculum.tasks) - 1
    arrived = method.context.arrived(last)

    features = x / np.linalg.norm(x, axis=1, keepdims=True)
    if random_features:
        features = np.maximum(features @ np.random.RandomState((0, 42)).standard_normal((64, 96)), 0)
        features /= np.linalg.norm(features, axis=1, keepdims=True)
    used = np.isin(y, arrived)
    pooled = Ridge(alpha=0.3, fit_intercept=False).fit(features[used].astype(float), y[used, None] == arrived)
    with torch.no_grad():
        scores = method.predictor(last, state)(torch.from_numpy(x))
    np.testing.assert_allclose(scores, pooled.predict(features), atol=1e-3)


def test_cleaning_the_eigenvalues_beats_solving_the_noisy_matrix():
    x, y = (torch.from_numpy(part) for part in blobs(per_class=300, width=100))
    features = torch.nn.functional.normalize(
        x.double() + 3 * torch.randn(x.shape, generator=seeded(0)), dim=1
    )
    noise = 3 * torch.randn(100, 100, generator=seeded(1), dtype=torch.float64)
    gram = features.T @ features + (noise + noise.T) / 2**0.5
    sums = torch.eye(6).double()[y].T @ features
    cleaned = ridge.solve_noisy(ridge.pack(gram), 3, ClassSums(sums, torch.ones(6), torch.zeros(6)), 0.1)
    naive = torch.linalg.solve(gram + 0.1 * torch.eye(100), sums.T).T
    accuracy = [((features @ weights.T).argmax(1) == y).double().mean() for weights in (cleaned, naive)]
    assert accuracy[0] > 0.99 > 0.9 > accuracy[1]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def test_too_wide_an_input_is_refused_before_round_one():
    wide = blobs(per_class=2, width=9000)
    with pytest.raises(ConfigError, match="9,000 features"):
        experiment(config(method__random_features=0), wide, wide)


def test_the_length_of_a_narrow_vector_is_not_lost():
    y = np.repeat(np.arange(3), 50)
    x = ((y + 1)[:, None] * [1.0, 1.0] + np.random.default_rng(0).normal(0, 0.05, (150, 2))).astype(
        np.float32
    )
    assert run(config(tasks={"count": 1}, method__ridge=1e-3), None, (x, y), (x, y)).last_accuracy > 0.95
