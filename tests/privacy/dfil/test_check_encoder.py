import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.dfil import check_encoder

SHAPE = (2, 4, 4)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 100 * x

    @staticmethod
    def backward(context, gradient):
        return gradient


def around(layer):
    layer = layer if isinstance(layer, nn.Module) else Apply(layer)
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Sequential(nn.GELU(), layer), nn.Flatten())


def refusal(encoder):
    with pytest.raises(PrivacyError) as caught:
        check_encoder(encoder, torch.rand(2, *SHAPE))
    return str(caught.value)


def written_into_zeros(x, last=lambda x: x):
    padded = x.new_zeros(len(x), 4, 4, 4)
    padded[:, :2] = x
    padded[:, 2:] += x.sin()
    return last(padded)


def hooked(x):
    x.register_hook(lambda gradient: gradient / 100)
    return x


def attention(dropout):
    return lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


def on_tokens(layer):
    return nn.Sequential(nn.Flatten(2), layer)


def recurrent(kind):
    layer = kind(16, 3, batch_first=True)
    return on_tokens(Apply(lambda x: layer(x)[0]))


@pytest.mark.parametrize(
    ("layer", "operation", "fix"),
    [
        (nn.ReLU(), "relu", "GELU"),
        (nn.ReLU(inplace=True), "relu", "GELU"),
        (nn.LeakyReLU(), "leaky_relu", "GELU"),
        (nn.PReLU(), "prelu_kernel", "GELU"),
        (nn.ReLU6(), "hardtanh", "GELU"),
        (nn.Hardtanh(), "hardtanh", "GELU"),
        (nn.Hardswish(), "hardswish", "GELU"),
        (nn.SELU(), "elu", "GELU"),
        (nn.Softplus(threshold=1), "softplus", "GELU"),
        (nn.Threshold(0.1, 0), "threshold", "GELU"),
        (nn.MaxPool2d(2), "max_pool2d_with_indices", "average pooling"),
        (nn.AdaptiveMaxPool2d(1), "adaptive_max_pool2d", "average pooling"),
        (functional.relu, "relu", "GELU"),
        (lambda x: x.amax(1), "amax", "logsumexp"),
        (lambda x: x.sort().values, "sort", "mean"),
        (torch.abs, "abs", "square"),
        (lambda x: x.norm(p=1, dim=1), "linalg_vector_norm", "square"),
        (lambda x: x[:, :1].norm(dim=1), "linalg_vector_norm", "square"),
        (lambda x: x.clamp(0, 1), "clamp", "tanh"),
        (lambda x: x.clamp_min(1e-12), "clamp_min", "tanh"),
        (lambda x: x / x.norm(dim=1, keepdim=True).clamp_min(1), "clamp_min", "tanh"),
        (lambda x: x.norm(dim=1).sub_(1).clamp_min(0), "clamp_min", "tanh"),
        (torch.sign, "sign", "after the noise"),
        (torch.round, "round", "after the noise"),
        (lambda x: x.div(0.1, rounding_mode="floor"), "div", "after the noise"),
        (lambda x: x * (x > 0), "gt", "after the noise"),
        (lambda x: written_into_zeros(x, torch.relu), "relu", "GELU"),
    ],
)
def test_a_kink_is_refused_with_its_layer_and_a_fix(layer, operation, fix):
    encoder = around(layer)
    message = refusal(encoder)
    assert message.startswith(f"Layer '1.1' ({type(encoder[1][1]).__name__}) applies {operation!r}")
    assert fix in message


@pytest.mark.parametrize(
    ("layer", "problem"),
    [
        (lambda x: x + x.detach(), "hides"),
        (lambda x: x + x.data, "hides"),
        (lambda x: x + x.detach().requires_grad_(), "hides"),
        (lambda x: x + torch.no_grad()(torch.sin)(x), "hides"),
        (lambda x: x + torch.inference_mode()(torch.sin)(x), "hides"),
        (lambda x: x * x[0, 0, 0, 0].item(), "hides"),
        (lambda x: x + torch.tensor(x.tolist()), "hides"),
        (lambda x: x + torch.from_numpy(np.sin(x.detach().numpy())), "hides"),
        (StraightThrough.apply, "hides"),
        (hooked, "hides"),
        (lambda x: x.long().float(), "rounds values to torch.int64"),
        (lambda x: x.half().float(), "rounds values to torch.float16"),
        (nn.Dropout(), "draws random numbers"),
        (attention(0.1), "draws random numbers"),
        (lambda x: x + torch.randn(x.shape), "draws random numbers"),
        (nn.BatchNorm2d(2), "as BatchNorm does in training mode"),
        (nn.BatchNorm2d(2, track_running_stats=False).eval(), "mixes records"),
        (nn.InstanceNorm2d(2, track_running_stats=True), "stored state"),
    ],
)
def test_hidden_random_and_stateful_layers_are_refused_and_left_unchanged(layer, problem):
    encoder = around(layer)
    before = copy.deepcopy(encoder.state_dict())
    message = refusal(encoder)
    assert message.startswith("Layer '1.1'")
    assert problem in message
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_plain_functions_and_the_modules_that_they_call_are_named():
    model = around(nn.ReLU())
    assert refusal(lambda x: model(x) + 1).startswith("Layer '1.1' (ReLU)")
    assert refusal(torch.relu).startswith("The encoder applies 'relu'")
    assert refusal(torch.detach).startswith("The encoder hides")


@pytest.mark.parametrize(
    "encoder",
    [
        lambda x: x - x.mean(0),
        lambda x: x.flip(0),
        lambda x: x / len(x),
        lambda x, calls=itertools.count(): x + next(calls),  # noqa: B008
    ],
)
def test_mixing_is_refused_even_with_one_blank_example(encoder):
    with pytest.raises(PrivacyError, match="changes with the other records"):
        check_encoder(encoder, torch.zeros(1, 5))


@pytest.mark.parametrize(
    ("encoder", "found"),
    [(lambda x: (x, x), "a tuple"), (torch.sum, "of shape []"), (lambda x: x.flatten(0, 1), "6 rows")],
)
def test_an_output_without_one_row_per_record_is_refused(encoder, found):
    assert found in refusal(encoder)


def test_an_example_is_needed():
    with pytest.raises(ValueError, match="at least one example"):
        check_encoder(torch.sin, torch.empty(0, 3))


@pytest.mark.parametrize(
    "layer",
    [
        *(kind() for kind in (nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Mish, nn.ELU, nn.CELU, nn.Softplus, nn.GLU)),
        nn.LogSigmoid(),
        nn.Softmax(1),
        nn.Dropout().eval(),
        nn.BatchNorm2d(2).eval(),
        nn.InstanceNorm2d(2, affine=True),
        nn.LayerNorm(4),
        nn.RMSNorm(4),
        nn.ConvTranspose2d(2, 2, 3),
        nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)).eval(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        on_tokens(nn.TransformerEncoderLayer(16, 2, 8, activation="gelu", batch_first=True).eval()),
        recurrent(nn.GRU),
        recurrent(nn.LSTM),
        attention(0),
        functional.normalize,
        written_into_zeros,
        lambda x: functional.interpolate(x, 3, mode="bicubic", antialias=True),
        lambda x: x * (torch.linspace(-1, 1, 4).abs() > 0.5),  # A kink that the input does not pass through
        lambda x: x.masked_fill(torch.eye(4, dtype=torch.bool), 0) + torch.ones_like(x).relu(),
        lambda x: torch.einsum("bcij,bcjk->bcik", x, x)[:, [1, 0]].double(),
    ],
)
def test_smooth_layers_pass_and_leave_the_generator_alone(layer):
    encoder, x = around(layer), torch.rand(1, *SHAPE)
    state = torch.get_rng_state()
    check_encoder(encoder, x)
    assert torch.equal(torch.get_rng_state(), state)
