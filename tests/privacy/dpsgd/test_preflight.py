import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from secure_fcil.config import ModelConfig
from secure_fcil.data.schema import Schema
from secure_fcil.errors import PrivacyError
from secure_fcil.models.backbones import build_backbone
from secure_fcil.privacy.dpsgd.preflight import check_per_example, check_training

torch.manual_seed(0)  # The layers in the tables below draw their weights on import.
X = torch.randn(6, 8)
Y = torch.tensor([0, 1, 2, 0, 1, 2])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class RunningMean(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("unset", None)

    def forward(self, x):
        self.update(self, x.detach().mean(0))
        return x


class NoisyScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return functional.dropout(x * self.scale, 0.5)


class OnRows(nn.Module):
    """Calls a layer on a rearranged batch."""

    def __init__(self, layer, there, back):
        super().__init__()
        self.layer, self.there, self.back = layer, there, back

    def forward(self, x):
        return self.back(self.layer(self.there(x)))


def network(middle=None):
    """Its head starts at zero, so no gradient reaches the lower layers until the preflight moves it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), middle or nn.Identity(), nn.Tanh(), nn.Linear(8, 3))
    nn.init.zeros_(model[3].weight)
    nn.init.zeros_(model[3].bias)
    return model


def entropy(model, x, y):
    return functional.cross_entropy(model(x), y, reduction="none")


def check(model, loss=entropy):
    """Run the preflight, and see that it changes nothing, whether it passes or not."""
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    try:
        check_training(model, lambda x, y: loss(model, x, y), X, Y)
    finally:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert torch.equal(torch.get_rng_state(), generator)
        assert all(parameter.grad is None for parameter in model.parameters())
        assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


def gradient_only(function):
    """The identity going forward, with the gradient of `function`."""
    return Apply(lambda h: h.detach() + (function(h) - function(h).detach()))


def mixup(partners):
    return lambda model, x, y: entropy(model, 0.7 * x + 0.3 * x[partners(len(x))], y)


def contrastive(model, x, y):
    return entropy(model, x, y) + 0.01 * (model(x) @ model(x).T).logsumexp(1)


def balanced(model, x, y):
    return entropy(model, x, y) * len(y) / (y.bincount()[y] * len(y.unique()))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(8), r"Layer '1' \(BatchNorm1d\) normalises.*GroupNorm"),
        (nn.BatchNorm1d(8, affine=False), "statistics of the batch"),
        (nn.BatchNorm1d(8).requires_grad_(False), "statistics of the batch"),
        (nn.BatchNorm1d(8, affine=False, track_running_stats=False).eval(), "statistics of the batch"),
        (nn.BatchNorm1d(8).eval(), "is trainable"),
        (nn.InstanceNorm1d(8, track_running_stats=True), "track_running_stats=False"),
        (nn.Embedding(8, 8, max_norm=100), "max_norm=None"),
        (RunningMean(lambda self, mean: self.mean.lerp_(mean, 0.1)), "changes '1.mean'"),
        (RunningMean(lambda self, mean: self.mean.data.add_(mean)), "changes '1.mean'"),
        (RunningMean(lambda self, mean: setattr(self, "mean", mean)), "changes '1.mean'"),
        (RunningMean(lambda self, mean: setattr(self, "unset", mean)), "changes '1.unset'"),
        (Apply(lambda h: h - h.mean(0)), "The loss depends .* other records"),
        (Apply(lambda h: h - h.mean(0).detach()), "The loss depends .* other records"),
        (nn.Sequential(nn.Dropout(), Apply(lambda h: h - h.mean(0))), "other records"),
        (gradient_only(lambda h: h - 0.01 * h.mean(0)), "The gradient of the loss depends"),
        (gradient_only(lambda h: h / h.detach().std()), "The gradient of the loss depends"),
        (gradient_only(lambda h: h / len(h)), "The gradient of '0.(weight|bias)'"),
        (
            OnRows(nn.Linear(4, 4), lambda h: h.view(-1, 4), lambda h: h.view(-1, 8)),
            r"'1.layer' \(Linear\) does not get one row per record",
        ),
        (
            OnRows(nn.Linear(8, 8), lambda h: h.expand(6, -1, -1), lambda h: h.mean(0)),
            "'1.layer'.*dimension 0",
        ),
        (OnRows(nn.Linear(8, 8), lambda h: h.flip(0), lambda h: h.flip(0)), "The gradient of"),
    ],
)
def test_unsound_layers_are_refused_by_name(layer, message):
    with pytest.raises(PrivacyError, match=message):
        check(network(layer))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, x, y: entropy(m, x, y).mean(), r"shape \[records\].*reduction='none'"),
        (lambda m, x, y: entropy(m, x, y)[:, None], r"shape \[records\]"),
        (lambda m, x, y: entropy(m, x.repeat(2, 1), y.repeat(2)), r"shape \[records\]"),
        (lambda m, x, y: entropy(m, x.repeat(2, 1), y.repeat(2)).view(2, -1).sum(0), "dimension 0"),
        (lambda m, x, y: entropy(m, x, y) / len(x), "size of the batch"),
        (lambda m, x, y: entropy(m, functional.dropout(x), y) / len(x), "size of the batch"),
        (lambda m, x, y: entropy(m, x, y) * (1 + torch.arange(len(x))), "position"),
        (lambda m, x, y: entropy(m, x, y) / y.bincount()[y], "class-count weights"),
        (balanced, "class-count weights"),
        (contrastive, "contrastive"),
        (mixup(torch.randperm), "mixup"),
        (mixup(lambda count: torch.rand(count).argsort()), "mixup"),
        (mixup(lambda count: torch.randint(count, (count,))), "mixup"),
        (lambda m, x, y: entropy(m, x, y) + 1e-9 * m[0].weight.square().sum(), "'0.weight'.*`penalty`"),
        (
            lambda m, x, y: entropy(m, x, y) + functional.linear(x, m[3].weight).sum(1),
            "'3.weight'.*call the layer",
        ),
        (lambda m, x, y: entropy(m, x, y) + m[0](m[3].weight[y]).sum(1), "'3.weight' outside"),
        (lambda m, x, y: entropy(m, x, y) + m[0].forward(x).sum(1), "'0.weight' outside"),
        (lambda m, x, y: entropy(m, x, y) * torch.nan, "not finite"),
        (lambda m, x, y: entropy(m, x, y).detach(), "no trainable layer"),
        (lambda m, x, y: functional.linear(x, torch.ones(8, requires_grad=True)), "no trainable layer"),
    ],
)
def test_unsound_losses_are_refused(loss, message):
    with pytest.raises(PrivacyError, match=message):
        check(network(), loss)


def test_a_teacher_outside_the_model_is_checked_too():
    teacher = nn.BatchNorm1d(8).requires_grad_(False)
    with pytest.raises(PrivacyError, match="other records"):
        check(network(), lambda model, x, y: entropy(model, teacher(x), y))


def test_a_layer_that_only_looks_standard_is_refused():
    model = network()
    model[0].forward = lambda x: functional.linear(x, 2 * model[0].weight, model[0].bias)
    with pytest.raises(PrivacyError, match=r"The gradient of '0\.weight'"):
        check(model)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(0.8),
        nn.AlphaDropout(),
        NoisyScale(),
        nn.BatchNorm1d(8).requires_grad_(False).eval(),
        OnRows(nn.Dropout1d(), lambda h: h.view(-1, 4, 2), nn.Flatten()),
        OnRows(
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), lambda h: h.view(-1, 2, 4), nn.Flatten()
        ),
        Apply(lambda h: h + h.sigmoid() * torch.randn_like(h)),
        Apply(lambda h: h + torch.normal(h.detach(), 0.1) + torch.empty_like(h).uniform_(-1, 1)),
        Apply(lambda h: torch.distributions.Normal(h, 1).rsample((3,)).mean(0)),
        Apply(lambda h: h * torch.distributions.Beta(2.0, 2.0).sample((len(h), 1))),
        Apply(lambda h: h * (torch.rand(len(h), 1) > 0.2)),
        Apply(lambda h: h * torch.bernoulli(h.detach().sigmoid())),
        Apply(lambda h: functional.dropout(h)[:, torch.randperm(8)]),
        Apply(functional.gumbel_softmax),
    ],
)
def test_random_and_frozen_layers_pass(layer):
    check(network(layer))


@pytest.mark.parametrize(
    "draw",
    [
        lambda y: torch.randint(3, y.shape),
        lambda y: torch.randint(1, 3, (len(y), 4))[:, 2],
        lambda y: torch.randint_like(y, 3),
        lambda y: torch.multinomial(torch.ones(3), len(y), replacement=True),
        lambda y: torch.distributions.Categorical(functional.one_hot(y, 3) + 0.5).sample(),
    ],
)
def test_random_pseudo_classes_pass(draw):
    centres = X[:3].flip(1)

    def loss(model, x, y):
        pseudo = draw(y)
        return entropy(model, x, y) + entropy(model, x - centres[y] + centres[pseudo], pseudo)

    check(network(), loss)


@pytest.mark.parametrize(("name", "width"), [("identity", None), ("mlp", None), ("cnn", 8), ("resnet18", 8)])
def test_the_built_in_backbones_pass(name, width):
    torch.manual_seed(0)
    schema = Schema("image", (3, 16, 16), ("a", "b", "c"))
    backbone = build_backbone(ModelConfig(backbone=name, width=width), schema, seed=0)
    model = nn.Sequential(backbone.module, nn.Linear(backbone.features, 3))
    check_training(model, lambda x, y: entropy(model, x, y), torch.rand(6, *schema.shape), Y)


def test_per_example_statistics_pass():
    check_per_example(
        lambda x, y: (functional.normalize(x), functional.one_hot(y, 3), y > 0), X, Y, "the sum"
    )


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        (lambda x, y: x.sum(0), "one row per record"),
        (lambda x, y: x[:, :6].T, "other records"),
        (lambda x, y: (x, x / x.abs().max()), "other records"),
        (lambda x, y: functional.one_hot(y), "other records"),
        (lambda x, y: x.cumsum(0), "other records"),
        (lambda x, y: x * (torch.arange(len(x)) < 5)[:, None], "position"),
        (lambda x, y, calls=itertools.count(): x + next(calls), "no state between calls"),  # noqa: B008
        (lambda x, y: x.log(), "NaN"),
    ],
)
def test_other_statistics_are_refused(statistic, message):
    with pytest.raises(PrivacyError, match=f"^The prototype statistic .*{message}"):
        check_per_example(statistic, X, Y, "the prototype statistic")
