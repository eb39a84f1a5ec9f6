import sqlite3

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from secure_fcil.config import ModelConfig
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.federation.shard import Steward
from secure_fcil.methods.pfedmxf.mixture import Mixture, Scorer
from secure_fcil.models.adapters import SpectralAdapter, cosine_basis, inverse_transform
from secure_fcil.models.backbones import build_backbone, made_up_inputs
from secure_fcil.models.blocks import cut
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.progress import Display
from tests.methods.test_leaks import uploads
from tests.support import blobs, config, experiment, final_state, run

DISJOINT = {"privacy__encryption": False, "method__frequency_sets": "disjoint"}
TINY = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


@pytest.fixture(scope="module", params=["dinov2", "vit"])
def transformer(request, tmp_path_factory):
    """The name of a tiny random model."""
    folder = tmp_path_factory.mktemp(request.param)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if request.param == "dinov2":
            model = transformers.Dinov2Model(transformers.Dinov2Config(**TINY, initializer_range=0.2))
        else:
            model = transformers.ViTModel(
                transformers.ViTConfig(**TINY, intermediate_size=16, initializer_range=0.2)
            )
    model.save_pretrained(folder)
    return f"hf:{folder}"


def images(per_class=40, seed=0):
    x, y = blobs(per_class, width=64, seed=seed)
    return (1 / (1 + np.exp(-x))).reshape(-1, 1, 8, 8), y


def first_round(settings):
    """Each client's upload in the first round of training."""
    prepared = experiment(settings)
    program, state = prepared.program, {}
    clients = []
    for name, shard in zip(program.clients, prepared.shards(Display()), strict=True):
        Ledger.create(database := sqlite3.connect(":memory:"))
        clients.append((Steward(program, name, shard, database), {}))
    for index, exchange in enumerate(program.exchanges[:2]):
        with program.computing(index):
            sent = [
                program.method.client_step(exchange, state, steward.handle(index, state), local)
                for steward, local in clients
            ]
        sums = {name: sum(upload[name].double() for upload in sent) for name in exchange.uploads}
        state = program.next_state(index, state, sums.__getitem__)
    return program.method.deal, [upload["spectrum 1"][0] for upload in sent]


def test_every_frequency_gives_a_unit_matrix_orthogonal_to_the_others():
    basis = cosine_basis(6)
    matrices = torch.stack([inverse_transform(basis, torch.tensor([n]), torch.ones(1)) for n in range(36)])
    torch.testing.assert_close(matrices.flatten(1) @ matrices.flatten(1).T, torch.eye(36))
    torch.testing.assert_close(matrices[0], torch.full((6, 6), 1 / 6))


@pytest.mark.parametrize("shape", [(2, 6), (1, 3, 6), (5, 3, 6), (0, 6)])
def test_an_adapter_is_its_layer_plus_the_spectrums_matrix_for_few_rows_and_many(shape):
    torch.manual_seed(0)
    layer, frequencies, coefficients = nn.Linear(6, 6), torch.tensor([1, 8, 9, 34]), torch.randn(4)
    x = torch.randn(shape)
    expected = layer(x) + 3 * x @ inverse_transform(cosine_basis(6), frequencies, coefficients).T
    torch.testing.assert_close(SpectralAdapter(layer, frequencies, coefficients, 3.0)(x), expected)


@pytest.mark.parametrize("count", [1, 3])
def test_a_cut_transformer_gives_the_same_features(transformer, count):
    schema = Schema("image", (3, 8, 8), ("a",))
    backbone = build_backbone(ModelConfig(backbone=transformer, resolution=12), schema, seed=0)
    prefix, rest = cut(backbone, count, schema.shape)
    x = made_up_inputs(schema.shape, 3)
    assert prefix.features == 10 * 16
    assert len(rest.module.projections()) == 2 * count
    torch.testing.assert_close(rest.module(prefix.module(x)), backbone.module(x))
    assert rest.module(prefix.module(x[:0])).shape == (0, 16)


def test_disjoint_sets_follow_capacity_and_make_updates_orthogonal():
    settings = config(
        "pfedmxf", method__frequencies=16, method__capacities=[1, 0.5, 0.25], split__scheme="iid", **DISJOINT
    )
    deal, spectra = first_round(settings)
    assert [int(spectrum.count_nonzero()) for spectrum in spectra] == [16, 8, 4]
    assert len(torch.cat([deal.of_task(task) for task in range(3)]).unique()) == 3 * 28
    updates = [inverse_transform(cosine_basis(deal.width), deal.of_task(0), own) for own in spectra]
    directions = nn.functional.normalize(torch.stack(updates).flatten(1), dim=1)
    torch.testing.assert_close(directions @ directions.T, torch.eye(3))


def test_under_encryption_every_client_adds_to_every_frequency():
    settings = config("pfedmxf", split__scheme="iid", method__frequency_sets=None)
    deal, spectra = first_round(settings)
    assert deal.sets == "shared"
    assert all(spectrum.all() for spectrum in spectra)


def test_sets_are_disjoint_by_default_without_encryption():
    result = run(config("pfedmxf", privacy__encryption=False, method__frequency_sets=None))
    assert result.config["method"]["frequency_sets"] == "disjoint"
    assert result.config["method"]["frequencies"] == 13**2 // 9
    assert result.last_accuracy > 0.95


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"method__frequency_sets": "disjoint"}, PrivacyError, "reads every client's update"),
        ({"method__capacities": [1, 1, 0.5]}, ConfigError, "share theirs"),
        ({"method__capacities": [1, 0.5], **DISJOINT}, ConfigError, "2 values for 3 clients"),
        ({"method__capacities": [1, 0, 1], **DISJOINT}, ConfigError, "capacities"),
        ({"method__frequencies": 19, **DISJOINT}, ConfigError, "at most 18"),
        ({"method__blocks": 1}, ConfigError, "has 0 blocks"),
    ],
)
def test_settings_that_do_not_fit_are_refused(keys, error, message):
    with pytest.raises(error, match=message):
        experiment(config("pfedmxf", **keys))


def test_too_many_features_are_refused():
    wide = blobs(per_class=2, width=4097)
    with pytest.raises(ConfigError, match="at most 4,096"):
        experiment(config("pfedmxf"), wide, wide)


def test_the_mixture_is_the_routers_task_times_the_experts_class():
    def fixed(probabilities, rows):
        return Scorer(nn.Identity(), torch.tensor(probabilities).log()[:, None], rows)

    # The middle class is in both tasks, which therefore get 0.5 + 0.1 and 0.1 + 0.3.
    experts = [fixed([0.25, 0.75], [0, 1]), fixed([0.5, 0.5], [1, 2])]
    mixture = Mixture(fixed([0.5, 0.2, 0.3], [0, 1, 2]), experts, torch.zeros(3))
    torch.testing.assert_close(mixture(torch.ones(1, 1)).exp(), torch.tensor([[0.15, 0.65, 0.2]]))


@pytest.mark.parametrize("refit", [True, False])
def test_later_tasks_leave_an_earlier_tasks_classifier_as_it_was(refit, tmp_path):
    tasks, models = [[0, 1], [2, 3], [4, 5]], []
    for count in (2, 3):
        settings = config(
            "pfedmxf", tasks={"classes": tasks[:count]}, method__frequencies=20, method__refit=refit
        )
        run(settings, tmp_path / str(count))
        state = final_state(tmp_path / str(count))
        assert state[f"spectrum {count}"].any()
        models.append(experiment(settings).program.method.predictor(count - 1, state))
    x = torch.from_numpy(blobs(seed=2)[0])
    for rows in tasks[:2]:
        torch.testing.assert_close(*(model(x)[:, rows].softmax(1) for model in models))


def test_label_skew_costs_nothing_and_personal_models_gain_from_it():
    def blurred(seed):
        x, y = blobs(per_class=200, seed=seed)
        return x + np.random.default_rng(seed + 9).normal(0, 4, x.shape).astype(np.float32), y

    even, skewed = (
        run(config("pfedmxf", tasks={"count": 2}, split=split), None, blurred(0), blurred(1))
        for split in ({"scheme": "iid"}, {"scheme": "quantity", "alpha": 1})
    )
    assert even.last_accuracy > 0.55
    assert skewed.last_accuracy > even.last_accuracy - 0.02
    assert all(client.personal_accuracy > client.own_accuracy + 0.05 for client in skewed.clients)


def test_adapters_in_blocks_beat_the_same_classifier_without_them(transformer):
    common = {"model": {"backbone": transformer}, "tasks": {"count": 2}, "method__batch_size": 8}
    adapted, plain = (
        run(config("pfedmxf", method__frequencies=size, **common), None, images(100), images(200, 1))
        for size in (128, 0)
    )
    assert adapted.config["method"]["blocks"] == 2
    assert 1 - adapted.task_aware_accuracy < 0.8 * (1 - plain.task_aware_accuracy)
    assert adapted.average_accuracy > plain.average_accuracy


def test_the_number_of_blocks_is_checked_and_may_be_zero(transformer):
    def prepared(blocks):
        settings = config("pfedmxf", model={"backbone": transformer}, method__blocks=blocks)
        return experiment(settings, images(), images())

    assert prepared(0).program.context.input_shape == (16,)
    with pytest.raises(ConfigError, match="has 3 blocks"):
        prepared(4)


def test_blocks_train_under_dp_within_the_budget(transformer, tmp_path):
    settings = config(
        "pfedmxf",
        model={"backbone": transformer},
        tasks={"count": 1},
        privacy__epsilon=8.0,
        method__refit=True,
        method__rounds=1,
        **DISJOINT,
    )
    result = run(settings, tmp_path, images(), images(seed=1))
    assert 7.9 < result.epsilon <= 8
    assert not result.notes
    assert final_state(tmp_path)["spectrum 1"].bool().float().mean() > 0.9


def test_with_refit_and_disjoint_sets_uploads_depend_on_records_only_through_the_verbs():
    settings = config(
        "pfedmxf",
        privacy__epsilon=8.0,
        split__clients=1,
        data__classes=list(range(6)),
        method__refit=True,
        **DISJOINT,
    )
    x, y = blobs(per_class=9, seed=5)
    assert uploads(settings, blobs()) == uploads(settings, (3 * x[y > 1], y[y > 1]))
