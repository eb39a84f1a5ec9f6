import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parameters_to_vector

from secure_fcil.config import ModelConfig
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError
from secure_fcil.models.backbones import build_backbone, resolve_device

TABLE = Schema("table", (5,), ("a", "b"))
USER_CODE = """
import torch
from torch import nn

torch.rand(3)
ready = nn.Linear(5, 2)

def with_schema(schema):
    return nn.Linear(schema.shape[0], len(schema.classes))

class Net(nn.LazyLinear):
    def __init__(self, hidden=7):
        super().__init__(hidden)

def needs_more(hidden):
    return nn.Linear(5, hidden)

def returns_nothing():
    pass
"""


def images(*shape):
    return Schema("image", shape, ("a", "b"))


def build(schema, seed=0, module=None, **settings):
    return build_backbone(ModelConfig(**settings), schema, seed=seed, module=module)


def weights(backbone):
    return parameters_to_vector(backbone.module.parameters())


@pytest.fixture
def user_code(tmp_path, monkeypatch):
    (tmp_path / "my_backbones.py").write_text(USER_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_backbones", None)


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (1, 28, 28), (3, 5, 70), (3, 224, 224)])
@pytest.mark.parametrize(("name", "width", "features"), [("mlp", 3, 3), ("cnn", 3, 12), ("resnet18", 2, 16)])
def test_networks_take_any_image_and_any_batch_size(name, width, features, shape):
    backbone = build(images(*shape), backbone=name, width=width)
    assert (backbone.name, backbone.features, backbone.frozen) == (name, features, False)
    for count in (0, 1):
        assert backbone.module(torch.zeros(count, *shape)).shape == (count, features)


@pytest.mark.parametrize(
    ("name", "features", "parameters"),
    [("mlp", 256, 852_480), ("cnn", 128, 355_744), ("resnet18", 512, 11_168_832)],
)
def test_default_sizes(name, features, parameters):
    backbone = build(images(3, 32, 32), backbone=name)
    assert (backbone.features, len(weights(backbone))) == (features, parameters)


def test_identity_flattens():
    backbone = build(images(1, 2, 2))
    assert (backbone.features, backbone.frozen) == (4, True)
    assert backbone.module(torch.arange(4.0).view(1, 1, 2, 2)).tolist() == [[0, 1, 2, 3]]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet18"])
def test_networks_are_smooth_and_give_per_example_gradients(name):
    module = build(images(1, 16, 16), backbone=name, width=4).module
    assert not any(isinstance(layer, nn.ReLU | nn.MaxPool2d | nn.BatchNorm2d) for layer in module.modules())
    inputs = torch.rand(2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    first = next(module.parameters())
    (alone,) = torch.autograd.grad(module(inputs[:1]).sum(), first)
    GradSampleModule(module, loss_reduction="sum")(inputs).sum().backward()
    torch.testing.assert_close(first.grad_sample[0], alone, atol=1e-3, rtol=1e-3)


def test_cnn_learns_digits():
    digits = load_digits()
    x = torch.from_numpy(digits.images[:400, None].astype(np.float32)) / 16
    y = torch.from_numpy(digits.target[:400])
    module = build(images(1, 8, 8), backbone="cnn", width=8).module
    optimiser = torch.optim.Adam(module.parameters(), 3e-3)
    for batch in torch.arange(300).repeat(6).split(50):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(x[batch]), y[batch]).backward()
        optimiser.step()
    assert (module(x[300:]).argmax(1) == y[300:]).float().mean() > 0.7


@pytest.mark.parametrize("name", ["mlp", "my_backbones:with_schema", "my_backbones:Net"])
def test_weights_depend_on_the_seed_alone(name, user_code):
    state = torch.get_rng_state()
    first = weights(build(TABLE, seed=1, backbone=name))
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(weights(build(TABLE, seed=1, backbone=name)), first)
    assert not torch.equal(weights(build(TABLE, seed=2, backbone=name)), first)


def test_threads_build_the_same_weights():
    with ThreadPoolExecutor(4) as pool:
        built = list(pool.map(lambda _: weights(build(TABLE, backbone="mlp")), range(8)))
    assert all(torch.equal(each, built[0]) for each in built)


def test_builder_gets_the_schema_only_if_it_asks(user_code):
    assert build(TABLE, backbone="my_backbones:with_schema").features == 2
    assert build(TABLE, backbone="my_backbones:Net").features == 7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ready", "names a Linear object"),
        ("needs_more", "no arguments or one named `schema`"),
        ("returns_nothing", "gave a NoneType"),
    ],
)
def test_wrong_builders(name, message, user_code):
    with pytest.raises(ConfigError, match=message):
        build(TABLE, backbone=f"my_backbones:{name}")


def test_own_module_is_copied_and_the_probe_leaves_no_trace():
    own = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    backbone = build(TABLE, module=own, frozen=True)
    assert (backbone.features, backbone.frozen, backbone.module.training) == (3, True, False)
    assert not any(parameter.requires_grad for parameter in backbone.module.parameters())
    torch.testing.assert_close(backbone.module.state_dict(), own.state_dict(), atol=0, rtol=0)
    assert own.training
    assert own[0].weight.requires_grad


def test_module_is_frozen_only_if_nothing_trains():
    own = nn.Linear(5, 3)
    own.weight.requires_grad = False
    assert not build(TABLE, module=own).frozen
    own.bias.requires_grad = False
    assert build(TABLE, module=own).frozen


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(4, 3), r"fails on float32 inputs of shape \[3, 5\]"),
        (nn.Unflatten(1, (5, 1)), r"returns shape \[3, 5, 1\]"),
        (nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (5, 3))), r"returns shape \[5, 3\]"),
        (nn.GRU(5, 3), "returns a tuple"),
        ("mlp", "gave a str"),
    ],
)
def test_wrong_modules(module, message):
    with pytest.raises(ConfigError, match=message):
        build(TABLE, module=module)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet"}, "Did you mean 'resnet18'"),
        ({"backbone": "cnn"}, "takes images, but the data holds tables"),
        ({"backbone": "hf:owner/name"}, "takes images"),
        ({"width": 8}, "model.width = 8 applies to"),
        ({"backbone": "mlp", "width": 8, "module": nn.Identity()}, "model.width = 8 applies to"),
        ({"backbone": "mlp", "resolution": 32}, "model.resolution = 32 applies to"),
    ],
)
def test_settings_that_do_not_fit(settings, message):
    with pytest.raises(ConfigError, match=message):
        build(TABLE, **settings)


def test_devices(monkeypatch):
    assert resolve_device("cpu") == torch.device("cpu")
    with pytest.raises(ConfigError, match="is not a device"):
        resolve_device("gpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="Set device = 'cpu'"):
        resolve_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert resolve_device("cuda:1") == torch.device("cuda", 1)
    with pytest.raises(ConfigError, match="the last GPU here is 'cuda:1'"):
        resolve_device("cuda:2")
