"""The GPU against the CPU. These tests need a CUDA GPU, and skip without one."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import secure_fcil
from attacks.runs import exchanges_by_target
from secure_fcil.config import ModelConfig
from secure_fcil.data.records import Records
from secure_fcil.data.schema import Schema
from secure_fcil.errors import PrivacyError
from secure_fcil.methods.registry import BUILT_IN, method_class
from secure_fcil.models import networks
from secure_fcil.models.backbones import build_backbone, made_up_inputs
from secure_fcil.models.features import extract_features
from secure_fcil.models.precision import full_precision
from secure_fcil.privacy import dfil
from secure_fcil.privacy.dpsgd.gradient import clipped_gradient_sum, set_private_gradient
from secure_fcil.privacy.dpsgd.preflight import check_training
from secure_fcil.privacy.noise import NoiseSource
from tests.support import blobs, config, experiment, final_state, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

GPU = "cuda"
SHAPE = (3, 16, 16)
MLP, CNN = {"backbone": "mlp", "width": 32}, {"backbone": "cnn", "width": 8}
# TF32 is off by several times this.
ROUNDING = 3e-5


def images(seed, per_class=40):
    x, y = blobs(per_class, width=3 * 8 * 8, seed=seed)
    return (1 / (1 + np.exp(-x))).reshape(-1, 3, 8, 8), y


IMAGES = {"train": images(0), "test": images(1)}


@pytest.fixture(autouse=True)
def a_caller_that_wants_tf32():
    with full_precision(except_cudnn=True), torch.random.fork_rng([]):
        torch.set_float32_matmul_precision("high")
        torch.manual_seed(0)
        yield


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(48, 32, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(len(x), 16, 48))[0][:, -1]


def transformer(dropout=0.0):
    block = nn.TransformerEncoderLayer(48, 2, 64, dropout, "gelu", batch_first=True)
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (16, 48)), block, nn.Flatten(), nn.Linear(768, 32))


def frozen_batch_norm():
    norm = nn.BatchNorm2d(32).requires_grad_(False).eval()
    return nn.Sequential(nn.Conv2d(3, 32, 3, 4), norm, nn.GELU(), nn.Flatten(), nn.Linear(512, 32))


NETWORKS = {
    "mlp": partial(networks.mlp, SHAPE),
    "cnn": partial(networks.cnn, SHAPE),
    "resnet18": partial(networks.resnet18, SHAPE, 32),
    "transformer": transformer,
    "batch norm": frozen_batch_norm,
    "lstm": partial(Recurrent, nn.LSTM),
    "gru": partial(Recurrent, nn.GRU),
}


def loss_of(model):
    return lambda x, y: cross_entropy(model(x), y, reduction="none")


def batch(count, device=GPU):
    return made_up_inputs(SHAPE, count).to(device), torch.arange(count, device=device) % 3


def clipped(model, x, y):
    sums = clipped_gradient_sum(model, loss_of(model), [(x, y)], clip_norm=0.01)
    return torch.cat([part.flatten() for part in sums]).cpu().double() / 0.01


@pytest.mark.parametrize("network", NETWORKS)
def test_clipped_gradients_are_the_cpus_and_one_record_moves_them_by_the_clip_norm(network):
    model = NETWORKS[network]()
    x, y = batch(24, "cpu")
    expected = clipped(copy.deepcopy(model).double(), x.double(), y)
    check_training(model.to(GPU), loss_of(model), *batch(6))
    found = clipped(model, *batch(24))
    assert (found - expected).norm() < ROUNDING * expected.norm()
    without = clipped(model, *(part[1:] for part in batch(24)))
    assert float((found - without).norm()) == pytest.approx(1, abs=ROUNDING)


def test_the_preflight_takes_dropout_and_refuses_mixing():
    model = nn.Sequential(transformer(dropout=0.2), nn.Dropout(), nn.Linear(32, 3)).to(GPU)
    check_training(model, loss_of(model), *batch(6))
    with pytest.raises(PrivacyError, match="other records"):
        check_training(model, lambda x, y: loss_of(model)(x - x.mean(0), y), *batch(6))


def test_a_private_gradient_has_its_noise_and_no_record_that_is_not_finite():
    model, (x, y) = NETWORKS["cnn"]().to(GPU), batch(8)
    x[0] = torch.nan
    options = {"clip_norm": 0.01, "noise_multiplier": 2.0, "divisor": 4.0, "noise": NoiseSource()}
    set_private_gradient(model, loss_of(model), [(x, y)], **options)
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    noise = gradient.cpu() * 4 / 0.01 - clipped(model, x[1:], y[1:])
    assert float(noise.std()) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("network", sorted(NETWORKS.keys() - {"lstm", "gru"}))
def test_traces_are_the_cpus_and_the_noise_covers_them(network):
    encoder, x = NETWORKS[network]().eval(), made_up_inputs(SHAPE, 3)
    exact = copy.deepcopy(encoder).double()
    traces, x_there = dfil.exact_traces(exact, x.double()), x.to(GPU)
    assert torch.allclose(dfil.exact_traces(encoder.to(GPU), x_there).cpu(), traces, rtol=ROUNDING, atol=0)
    found = dfil.calibrate(encoder, [x_there], dfil=1.0)
    true_dfil = traces.numpy() / (x[0].numel() * found.noise_std**2)
    assert (true_dfil <= found.record_dfil).all()
    assert 1 / 1.2**2 <= true_dfil.max() <= found.record_dfil.max() <= 1
    released = dfil.release(encoder, x_there.repeat(200, 1, 1, 1), found.noise_std).cpu()
    noise = released - exact(x.double()).detach().repeat(200, 1)
    assert float(noise.std()) == pytest.approx(found.noise_std, rel=0.05)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Dropout(), nn.BatchNorm2d(3), nn.MaxPool2d(2)], ids=repr)
def test_an_unfit_encoder_is_refused(layer):
    with pytest.raises(PrivacyError, match=type(layer).__name__):
        dfil.check_encoder(nn.Sequential(layer).to(GPU), batch(3)[0])


def test_a_recurrent_encoder_is_sent_to_the_cpu():
    with pytest.raises(PrivacyError, match="device = 'cpu'"):
        dfil.check_encoder(NETWORKS["lstm"]().eval().to(GPU), batch(3)[0])


@pytest.fixture
def pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=4)).save_pretrained(tmp_path / "m")
    return {"backbone": f"hf:{tmp_path / 'm'}", "resolution": 16}


def test_features_are_the_cpus_and_share_their_cache(pretrained):
    records = Records.of(*IMAGES["train"])
    for settings in (pretrained, {"backbone": "resnet18", "frozen": True}):
        backbone = build_backbone(ModelConfig(**settings), Schema("image", (3, 8, 8), ("a",)), seed=0)
        found = extract_features(backbone, records, torch.device(GPU))
        expected = backbone.module(records.read()[0])
        assert (found.read()[0] - expected).norm() < ROUNDING * expected.norm()
        assert extract_features(backbone, records, torch.device("cpu")).source == found.source


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
@pytest.mark.parametrize("method", BUILT_IN)
def test_each_method_is_as_accurate_as_on_the_cpu(method, model):
    expected, found = (run(config(method, model=model, device=each), **IMAGES) for each in ("cpu", GPU))
    assert found.average_accuracy == pytest.approx(expected.average_accuracy, abs=0.05)
    assert found.task_aware_accuracy == pytest.approx(expected.task_aware_accuracy, abs=0.05)


@pytest.mark.parametrize("encryption", [False, True])
@pytest.mark.parametrize("method", BUILT_IN)
def test_forked_clients_learn_what_threads_do(method, encryption, tmp_path):
    settings = config(method, model=MLP, device=GPU, privacy={"encryption": encryption})
    run(settings, tmp_path / "threads")
    run(settings, tmp_path / "processes", in_process=False)
    states = (final_state(tmp_path / name) for name in ("threads", "processes"))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


PROTECTED = [(method, "epsilon") for method in BUILT_IN if "dp" in method_class(method).protections]
PROTECTED += [("hr", "dfil"), ("tagfed", "dfil")]


@pytest.mark.parametrize("backbone", ["cnn", "pretrained"])
@pytest.mark.parametrize(("method", "key"), PROTECTED)
def test_a_protected_run_spends_what_it_does_on_the_cpu(method, key, backbone, request):
    model = CNN if backbone == "cnn" else request.getfixturevalue(backbone)
    settings = partial(config, method, model=model, privacy={key: 500.0}, split__clients=2)
    expected = run(settings(), **IMAGES)
    found = run(settings(device=GPU), in_process=backbone != "cnn", **IMAGES)
    assert found.epsilon == expected.epsilon
    assert 0 < (found.epsilon or found.dfil_spent) <= 500
    assert found.average_accuracy == pytest.approx(expected.average_accuracy, abs=0.2)


def test_a_table_is_standardised_as_on_the_cpu(tmp_path):
    pytest.importorskip("duckdb")
    rows = [f"{50 + 9 * a},{b},{label}" for (a, b), label in zip(*blobs(width=2), strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,label", *rows]))
    settings = {"data": {"train": str(tmp_path / "t.csv"), "label": "label"}, "tasks": {"count": 2}}
    for device in ("cpu", GPU):
        secure_fcil.run(settings | {"device": device}, tmp_path / device, in_process=True)
    torch.testing.assert_close(*(final_state(tmp_path / each)["scale.std"] for each in ("cpu", GPU)))


@pytest.mark.parametrize("model", [MLP, CNN], ids=["mlp", "cnn"])
@pytest.mark.parametrize("method", BUILT_IN)
def test_every_target_of_every_method(method, model, tmp_path):
    data = IMAGES if model is CNN else {"train": blobs(), "test": blobs(seed=1)}
    settings = config(method, model=model, device=GPU)
    run(settings, tmp_path, **data)
    for target in exchanges_by_target(experiment(settings, **data).program):
        result = secure_fcil.attack(tmp_path, target, victims=100, effort=0.1, show_records=True, **data)
        assert result.findings or result.audit
        for found in result.findings:
            assert found.controls[0].mse.value < found.prior_mse


def test_the_audit_passes_the_mechanism_and_finds_members_without_noise(tmp_path):
    data = {"train": blobs(width=200), "test": blobs(width=200, seed=1)}
    run(config("fedavg", device=GPU, privacy__epsilon=1.0, method__dp_steps=8), tmp_path, **data)
    assert secure_fcil.attack(tmp_path, "membership", victims=900, **data).verdict == "resisted"


def test_an_encoder_is_attacked_down_to_the_bound():
    x = torch.randn(700, 12, device=GPU)
    result = secure_fcil.attack_encoder(nn.Identity(), x[:300], x[300:], dfil=100.0, effort=0.2)
    assert result.best_mse == pytest.approx(result.bound_unbiased, rel=0.15)


def test_a_sweep_tells_too_little_noise_from_enough(tmp_path):
    data = {"train": blobs(per_class=200), "test": blobs(seed=1)}
    options = {"dfil": ["off", 1e-4], "effort": 0.1, "threshold": 0.1, "jobs": 2, **data}
    (series,) = secure_fcil.sweep(config("hr", device=GPU, split__clients=1), tmp_path, **options).series
    assert [each.verdict for each in series.settings] == ["leaks", "resisted"]
