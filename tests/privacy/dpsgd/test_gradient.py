import copy
import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional

from secure_fcil.errors import PrivacyError
from secure_fcil.models import networks
from secure_fcil.privacy.dpsgd.gradient import (
    _NOISE_BLOCK,
    ClippedSum,
    clipped_gradient_sum,
    set_private_gradient,
)
from secure_fcil.privacy.dpsgd.preflight import check_training
from secure_fcil.privacy.noise import NoiseSource

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


class Wired(nn.Module):
    """Layers, and a function that says how they are called."""

    def __init__(self, wiring, *layers):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, x):
        return self.wiring(x, *self.layers)


class CosineHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.tensor(2.0))
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        return self.scale * functional.normalize(x + self.shift) @ functional.normalize(self.weight).T


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 4)
        self.factors = nn.ParameterList([torch.randn(6, 2), torch.randn(2, 4)])

    def forward(self, x, *, scale):
        hidden = x @ self.factors[0]
        return hidden, self.base(x) + scale * hidden @ self.factors[1]


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def frozen(layer, *names):
    for name in names:
        getattr(layer, name).requires_grad_(False)
    return layer


def tied(first, second):
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def residual(x, first, second):
    hidden = first(x)
    hidden += x
    return second(hidden.relu_())


def distilled(x, student, teacher):
    with torch.no_grad():
        target = teacher(x) + student(x)
    return student(x) * target


def after_linear(layer):
    return nn.Sequential(nn.Linear(6, 6), layer)


def on_tokens(layer):
    return Wired(lambda x, layer: layer((x.abs() * 3).long() % 5), layer)


BATCHED = {
    "linear": ((6,), lambda: nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 4, bias=False))),
    "linear 3-D": ((3, 6), lambda: nn.Linear(6, 8)),
    "linear 4-D": ((5, 7, 6), lambda: nn.Linear(6, 3)),
    "conv1d": ((4, 11), lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2)),
    "conv1d circular": ((4, 30), lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular")),
    "conv2d": ((3, 9, 8), lambda: nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 0))),
    "conv2d wide": ((16, 9, 8), lambda: nn.Conv2d(16, 16, 3, stride=(1, 2), padding=(2, 1), dilation=(2, 1))),
    "conv2d few positions": ((8, 4, 4), lambda: nn.Conv2d(8, 16, 3, stride=2, padding=1)),
    "conv2d one position": ((3, 3, 3), lambda: nn.Conv2d(3, 5, 3, padding="valid")),
    "conv2d same": ((3, 8, 8), lambda: nn.Conv2d(3, 4, (2, 4), padding="same", padding_mode="replicate")),
    "conv2d reflect": ((3, 8, 8), lambda: nn.Conv2d(3, 4, 3, padding=2, dilation=2, padding_mode="reflect")),
    "conv2d groups": ((4, 6, 6), lambda: nn.Conv2d(4, 6, 3, groups=2)),
    "conv2d depthwise": ((4, 3, 3), lambda: nn.Conv2d(4, 8, 3, groups=4, bias=False)),
    "conv3d": ((2, 5, 6, 4), lambda: nn.Conv3d(2, 3, 2, stride=(1, 2, 1), padding=1)),
    "conv1d many positions": ((4, 300), lambda: nn.Conv1d(4, 6, 3, 2, 2, dilation=2, padding_mode="reflect")),
    "conv2d many positions": ((4, 24, 13), lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2)),
    "conv3d many positions": ((2, 6, 6, 6), lambda: nn.Conv3d(2, 3, 3, padding=1)),
    "channels last": (
        (3, 14, 14),
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 16, 3, stride=2)).to(
            memory_format=torch.channels_last
        ),
    ),
    "conv transpose": ((3, 4, 4), lambda: nn.ConvTranspose2d(3, 2, 3, stride=2, output_padding=1)),
    "group norm": ((3, 5, 5), lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(True))),
    "group norm 2-D": ((6,), lambda: after_linear(nn.GroupNorm(2, 6))),
    "layer norm": ((3, 6), lambda: after_linear(nn.LayerNorm(6))),
    "layer norm 2-D": ((6,), lambda: after_linear(nn.LayerNorm(6))),
    "layer norm without bias": ((3, 6), lambda: after_linear(nn.LayerNorm((3, 6), bias=False))),
    "rms norm": ((3, 6), lambda: after_linear(nn.RMSNorm(6))),
    "instance norm": ((3, 6), lambda: after_linear(nn.InstanceNorm1d(3, affine=True))),
    "frozen batch norm": ((6,), lambda: after_linear(nn.BatchNorm1d(6).requires_grad_(False).eval())),
    "prelu": ((6,), lambda: after_linear(nn.PReLU())),
    "embedding": ((7,), lambda: on_tokens(nn.Embedding(5, 3))),
    "embedding with padding": ((7,), lambda: on_tokens(nn.Embedding(5, 3, padding_idx=1))),
    "frozen weight": ((6,), lambda: after_linear(frozen(nn.Linear(6, 4), "weight"))),
    "frozen bias": ((3, 5, 5), lambda: frozen(nn.Conv2d(3, 4, 3), "bias")),
    "frozen conv weight": ((3, 5, 5), lambda: frozen(nn.Conv2d(3, 4, 3), "weight")),
    "frozen layer": ((6,), lambda: after_linear(nn.Linear(6, 4).requires_grad_(False))),
    "raw parameters": ((6,), lambda: after_linear(CosineHead())),
    "two outputs": ((6,), lambda: Wired(lambda x, a: torch.cat(a(x, scale=0.5), 1), LowRank())),
    "subclass": ((6,), lambda: after_linear(Doubled(6, 4))),
    "weight norm": ((6,), lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 4))),
    "attention": ((3, 6), lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)),
    "reused linear": ((6,), lambda: Wired(lambda x, a: a(a(x).tanh()), nn.Linear(6, 6))),
    "reused conv": ((4, 8, 8), lambda: Wired(lambda x, a: a(a(x).tanh()), nn.Conv2d(4, 4, 3, 2, 1))),
    "tied linears": ((6,), lambda: tied(nn.Linear(6, 6), nn.Linear(6, 6))),
    "tied embedding": ((7,), lambda: on_tokens(tied(nn.Embedding(5, 3), nn.Linear(3, 5)))),
    "in place": ((6,), lambda: Wired(residual, nn.Linear(6, 6), nn.Linear(6, 4))),
    "in place on a view": ((3, 6), lambda: Wired(residual, nn.Linear(6, 6), nn.Linear(6, 4))),
    "teacher": ((6,), lambda: Wired(distilled, nn.Linear(6, 4), nn.Linear(6, 4))),
    "unused output": ((6,), lambda: Wired(lambda x, a, b: (b(x), a(x))[1], nn.Linear(6, 4), nn.Linear(6, 4))),
    "keyword input": ((6,), lambda: Wired(lambda x, a: a(input=x), nn.Linear(6, 4))),
    "positions that cancel": ((2, 6), lambda: Wired(lambda x, a: a(x + 30).diff(dim=1), nn.Linear(6, 8))),
    "mlp": ((3, 4, 4), lambda: networks.mlp((3, 4, 4), width=16)),
    "cnn": ((3, 32, 32), lambda: networks.cnn((3, 32, 32), width=16)),
    "resnet18": ((3, 16, 16), lambda: networks.resnet18((3, 16, 16), width=4)),
}
ONE_BY_ONE = {
    "lstm": ((3, 6), lambda: Wired(lambda x, a: a(x)[0], nn.LSTM(6, 4, batch_first=True))),
    "mask as long as the batch": (
        (7, 6),
        lambda: Wired(
            lambda x, a: a(x, x, x, attn_mask=torch.ones(7, 7).tril())[0],
            nn.MultiheadAttention(6, 2, batch_first=True),
        ),
    ),
}
MODELS = BATCHED | ONE_BY_ONE


def build(name, records=7):
    torch.manual_seed(0)
    shape, factory = MODELS[name]
    model = factory()

    def loss(x, y):
        output = model(x).flatten(1)
        return functional.cross_entropy(output, y, reduction="none") + 0.1 * output.square().mean(1)

    return model, loss, torch.randn(records, *shape), torch.arange(records) % 3


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def one_at_a_time(model, loss, x, y):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = (loss(x[i, None], y[i, None])[0] for i in range(len(x)))
    return torch.stack([flat(torch.autograd.grad(one, parameters, materialize_grads=True)) for one in losses])


def clipped(model, loss, x, y, clip_norm=1.0):
    return flat(clipped_gradient_sum(model, loss, [(x, y)], clip_norm=clip_norm))


@pytest.mark.parametrize("name", MODELS)
def test_the_clipped_sum_equals_autograd_on_one_record_at_a_time(name, monkeypatch):
    if name in BATCHED:
        monkeypatch.delattr(ClippedSum, "add_one_by_one")
    model, loss, x, y = build(name)
    gradients = one_at_a_time(model, loss, x, y)
    norms = gradients.double().norm(dim=1).float()
    clip_norm = float(norms.median())
    expected = (clip_norm / norms).clamp(max=1) @ gradients
    assert (clipped(model, loss, x, y, clip_norm) - expected).norm() < 1e-4 * clip_norm


@pytest.mark.parametrize("name", MODELS)
def test_the_preflight_accepts_what_is_clipped_correctly(name):
    check_training(*build(name, records=6))


@pytest.mark.parametrize(
    "name",
    [
        "linear 3-D",
        "conv2d few positions",
        "conv2d many positions",
        "raw parameters",
        "mlp",
        "cnn",
        "resnet18",
    ],
)
@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e4, 1e9, 1e18, 1e30, math.inf, math.nan])
def test_one_record_moves_the_sum_by_at_most_the_clip_norm(name, scale):
    model, loss, x, y = build(name)
    x[3] *= scale
    others = torch.arange(len(x)) != 3
    moved = (clipped(model, loss, x, y, 0.01) - clipped(model, loss, x[others], y[others], 0.01)).norm()
    assert moved <= (0.01 * 1.0001 if math.isfinite(scale) else 1e-6)
    if scale == 1:
        assert moved == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e6, 1e8, 1e12])
def test_cancellation_between_positions_cannot_hide_a_gradient(offset):
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False)
    direction = torch.randn(64)
    for _ in range(10):
        x = offset * torch.randn(1, 1, 64) + torch.randn(1, 2, 64) * max(1, offset * 1e-7)
        assert (
            clipped(model, lambda x, y: model(x).diff(dim=1)[:, 0] @ direction, x, torch.zeros(1)).norm()
            < 1.0001
        )


@pytest.mark.parametrize("positions", [1, 2])
def test_underflow_cannot_hide_a_gradient(positions):
    model = nn.Linear(512, 4, bias=False)
    x = torch.full((1, positions, 512), 1e-23)
    assert (
        clipped(model, lambda x, y: 1e18 * model(x).sum((1, 2)), x, torch.zeros(1), 1e-5).norm() < 1.0001e-5
    )


def test_a_record_with_an_infinite_loss_adds_zero_even_if_its_gradient_is_finite():
    model, loss, x, y = build("linear")
    actual = clipped(model, lambda x, y: loss(x, y) + torch.where(y == 0, math.inf, 0), x, y)
    torch.testing.assert_close(actual, clipped(model, loss, x[y != 0], y[y != 0]))


def test_a_record_on_which_the_loss_raises_adds_zero():
    model, _, x, y = build("linear")

    def loss(x, y):
        return functional.binary_cross_entropy(model(x)[:, 0].sigmoid(), (y > 0).float(), reduction="none")

    x[0] = math.nan
    with pytest.raises(RuntimeError):
        loss(x, y)
    torch.testing.assert_close(clipped(model, loss, x, y), clipped(model, loss, x[1:], y[1:]))


@pytest.mark.parametrize("error", [AssertionError, KeyError, TypeError])
def test_a_bad_record_adds_zero_when_the_loss_takes_only_later_classes(error):
    model, loss, x, y = build("linear")

    def checked(x, y):
        if x.isnan().any():
            raise error
        return loss(x, y - 10)

    x[0] = math.nan
    torch.testing.assert_close(clipped(model, checked, x, y + 10), clipped(model, loss, x[1:], y[1:]))


def test_a_bad_record_does_not_make_a_loss_that_works_in_place_change_the_others_twice():
    model, loss, x, y = build("linear")

    def in_place(x, y):
        if x.mul_(-3).isnan().any():
            raise ValueError
        return loss(x, y)

    x[0] = math.nan
    expected = clipped(model, loss, -3 * x[1:], y[1:])
    torch.testing.assert_close(clipped(model, in_place, x, y), expected)


def test_a_broken_loss_raises_without_quoting_a_record_and_leaves_no_hooks():
    model, _, x, y = build("linear")

    def loss(x, y):
        model(x)
        raise ValueError(f"largest value {x.max():.0f}")

    with pytest.raises(ValueError, match="largest value 0") as raised:
        clipped(model, loss, x + 50, y)
    assert raised.value.__context__ is None
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def test_folded_records_are_still_clipped_as_records():
    model, _, x, y = build("linear 3-D", records=1)
    assert clipped(model, lambda x, y: model(x.flatten(0, 1)).view(len(x), -1).sum(1), x, y).norm() < 1.0001


@pytest.mark.parametrize("reshape", [torch.mean, lambda losses: losses[:, None]])
def test_a_loss_of_another_shape_is_refused(reshape):
    model, loss, x, y = build("linear")
    with pytest.raises(PrivacyError, match=r"shape \[records\]"):
        clipped(model, lambda x, y: reshape(loss(x, y)), x, y)


def test_the_sum_does_not_depend_on_how_the_sample_is_split():
    model, loss, x, y = build("group norm", records=100)
    sizes = [0, 1, 40, 0, 59]
    parts = zip(x.split(sizes), y.split(sizes), strict=True)
    actual = flat(clipped_gradient_sum(model, loss, parts, clip_norm=1e9))
    torch.testing.assert_close(actual, one_at_a_time(model, loss, x, y).sum(0), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["group norm", "raw parameters", "lstm"])
def test_the_model_is_left_as_it_was(name):
    model, loss, x, y = build(name)
    before = copy.deepcopy(model)
    with torch.no_grad():
        assert clipped(model, loss, x, y).any()
    for layer, old in zip(model.modules(), before.modules(), strict=True):
        assert vars(layer).keys() == vars(old).keys()
        assert not (layer._forward_hooks or layer._forward_pre_hooks or layer._forward_hooks_with_kwargs)
    assert all(parameter.grad is None and not vars(parameter) for parameter in model.parameters())
    assert torch.equal(flat(model.parameters()), flat(before.parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_precisions_are_clipped_as_tightly(dtype):
    model, loss, x, y = build("linear", records=1)
    model.to(dtype)
    assert clipped(model, loss, x.to(dtype), y, 0.01).norm() == pytest.approx(0.01, rel=1e-5)
    private = {"clip_norm": 1, "noise_multiplier": 1, "divisor": 1, "noise": NoiseSource()}
    set_private_gradient(model, loss, [(x.to(dtype), y)], **private)
    assert all(parameter.grad.dtype == dtype for parameter in model.parameters())


@pytest.mark.parametrize("sizes", [[], [0], [5]])
def test_every_trainable_parameter_gets_noise_of_the_stated_size(sizes):
    model = nn.ModuleList([nn.Linear(200, 200, bias=False) for _ in range(3)])
    used, unused, fixed = model
    fixed.requires_grad_(False)
    batches = [(torch.randn(size, 200), torch.zeros(size)) for size in sizes]
    private = {"clip_norm": 3, "noise_multiplier": 2, "divisor": 4, "noise": NoiseSource()}
    set_private_gradient(model, lambda x, y: used(x).sum(1), batches, **private)
    for layer in (used, unused):
        assert layer.weight.grad.std() == pytest.approx(1.5, rel=0.025)  # Seven standard errors.
    assert stats.kstest(unused.weight.grad.flatten() / 1.5, "norm").pvalue > 1e-10
    assert fixed.weight.grad is None


def test_noise_is_centred_on_the_clipped_sum_and_never_repeats():
    model = nn.Linear(1000, 600, bias=False)  # Several blocks of noise.
    batches = [(torch.ones(3, 1000), torch.zeros(3))]
    private = {"clip_norm": 1, "noise_multiplier": 0.002, "divisor": 4, "noise": NoiseSource()}
    steps = []
    for _ in range(2):
        torch.manual_seed(0)
        set_private_gradient(model, lambda x, y: model(x).sum(1), batches, **private)
        steps.append((4 * model.weight.grad.flatten() - 3 / math.sqrt(600_000)) / 0.002)
    assert stats.kstest(steps[0], "norm").pvalue > 1e-10
    for first, second in (steps, (steps[0][:-_NOISE_BLOCK], steps[0][_NOISE_BLOCK:])):
        assert abs(first @ second) < 6.5 * math.sqrt(len(first))


def test_without_noise_the_gradient_is_the_clipped_sum_over_the_divisor():
    model, loss, x, y = build("linear")
    loss(x, y).sum().backward()
    set_private_gradient(
        model, loss, [(x, y)], clip_norm=1, noise_multiplier=0, divisor=4, noise=NoiseSource()
    )
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), clipped(model, loss, x, y) / 4)


@pytest.mark.parametrize("name", ["clip_norm", "noise_multiplier", "divisor"])
@pytest.mark.parametrize("value", [-1, math.inf, math.nan])
def test_unusable_settings_are_refused(name, value):
    model, loss, x, y = build("linear")
    settings = {"clip_norm": 1, "noise_multiplier": 1, "divisor": 1, name: value}
    with pytest.raises(PrivacyError, match=name):
        set_private_gradient(model, loss, [(x, y)], noise=NoiseSource(), **settings)
