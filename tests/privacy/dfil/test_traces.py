import pytest
import torch
import transformers
from scipy import stats
from torch import nn
from torch.nn import functional

from secure_fcil.errors import PrivacyError
from secure_fcil.models import networks
from secure_fcil.privacy.dfil import calibrate, estimated_traces, exact_traces, trace_penalty

FALSE_ALARM = 1e-10


def reference(encoder, x):
    jacobians = [torch.autograd.functional.jacobian(encoder, record[None]) for record in x]
    return torch.stack([jacobian.double().square().sum() for jacobian in jacobians])


def dinov2(tokens):
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=4
    )
    model = transformers.Dinov2Model(config).requires_grad_(False).eval()
    return lambda x: model(functional.interpolate(x, 8, mode="bicubic")).last_hidden_state[:, tokens]


NETWORKS = {
    "mlp": lambda: (networks.mlp((7,), 5), (7,)),
    "widening mlp": lambda: (networks.mlp((3,), 21), (3,)),
    "cnn": lambda: (networks.cnn((3, 8, 8), 4), (3, 8, 8)),
    "widening cnn": lambda: (networks.cnn((1, 3, 3), 4), (1, 3, 3)),
    "resnet18": lambda: (networks.resnet18((1, 12, 12), 2), (1, 12, 12)),
    "unit length": lambda: (functional.normalize, (5,)),
    "one value": lambda: (lambda x: x.sin().sum(1), (5,)),
    "in place": lambda: (nn.SiLU(inplace=True), (5,)),
    "dinov2": lambda: (dinov2(0), (3, 2, 2)),
    "widening dinov2": lambda: (dinov2(slice(None)), (3, 2, 2)),
}


@pytest.mark.parametrize(("inputs", "outputs"), [(40, 3), (3, 40), (17, 17), (1, 1)])
@pytest.mark.parametrize("records", [1, 3, 50])
def test_a_linear_encoders_trace_is_the_sum_of_its_squared_weights(inputs, outputs, records):
    encoder = nn.Linear(inputs, outputs)
    expected = encoder.weight.detach().double().square().sum().expand(records)
    torch.testing.assert_close(exact_traces(encoder, torch.rand(records, inputs)), expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_match_their_full_jacobian_and_can_be_calibrated(name):
    encoder, shape = NETWORKS[name]()
    x = torch.rand(3, *shape)
    before = x.clone()
    expected = reference(lambda x: encoder(x.clone()), x)
    torch.testing.assert_close(exact_traces(encoder, x), expected, rtol=1e-4, atol=0)
    calibration = calibrate(encoder, [x], dfil=1, failure_probability=FALSE_ALARM)
    assert (expected.numpy() / (x[0].numel() * calibration.noise_std**2) <= calibration.record_dfil).all()
    assert torch.equal(x, before)
    assert not x.requires_grad


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 500), (500, 2)])
def test_exact_traces_take_the_shorter_side(inputs, outputs):
    linear, passes = nn.Linear(inputs, outputs), []

    def encoder(x):
        if x.requires_grad:
            x.register_hook(passes.append)
        return linear(x)

    exact_traces(encoder, torch.rand(16, inputs))
    assert len(passes) <= 2


def test_a_branch_with_no_second_derivative_still_counts():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 3 * x

        @staticmethod
        def backward(context, gradient):
            return 3 * gradient.detach()

    traces = exact_traces(lambda x: torch.cat([x, Triple.apply(x)], 1), torch.rand(16, 4))
    assert traces.tolist() == pytest.approx([40] * 16)


def test_records_keep_their_order_across_passes():
    x = torch.rand(70, 2048)
    traces = exact_traces(lambda x: x.square().sum(1), x)
    torch.testing.assert_close(traces, 4 * x.double().square().sum(1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_off_and_weights_get_none(mode):
    encoder = networks.mlp((4,), 6)
    with mode():
        x = torch.rand(2, 4)
        traces = exact_traces(encoder, x)
        assert calibrate(encoder, [x], dfil=1).noise_std > 0
    torch.testing.assert_close(traces, reference(encoder, x.clone()), rtol=1e-5, atol=0)
    assert all(parameter.grad is None for parameter in encoder.parameters())


@pytest.mark.parametrize("rank", [1, 8])
def test_the_estimate_and_its_error_follow_the_chi_squared_law(rank):
    probes, x = 20_003, torch.rand(2, 16)
    mask = 3.0 * (torch.arange(16) < rank)
    mean, error = estimated_traces(lambda x: x * mask, x, probes)
    low, high = stats.chi2.interval(1 - FALSE_ALARM, rank * probes)
    assert ((low < mean * probes / 9) & (mean * probes / 9 < high)).all()
    assert error.tolist() == pytest.approx([9 * (2 * rank / probes) ** 0.5] * 2, rel=0.15)


def test_estimates_of_a_network_are_within_their_errors():
    encoder, x = networks.mlp((12,), 20), 5 * torch.randn(3, 12)
    mean, error = estimated_traces(encoder, x, 4000)
    assert ((mean - reference(encoder, x)).abs() < 8 * error).all()
    assert (error < 0.03 * mean).all()


def test_probes_neither_follow_nor_move_the_global_generator():
    x, state = torch.rand(2, 8), torch.get_rng_state()
    first, second = (estimated_traces(torch.sin, x, 4)[0] for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first, second)


def test_no_records_have_no_traces():
    x = torch.empty(0, 4)
    results = [exact_traces(torch.sin, x), *estimated_traces(torch.sin, x, 2), trace_penalty(torch.sin, x)]
    assert [result.shape for result in results] == [(0,)] * 4


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="at least 2 probes"):
        estimated_traces(torch.sin, torch.rand(2, 2), 1)
    with pytest.raises(ValueError, match="step"):
        trace_penalty(torch.sin, torch.rand(2, 2), step=0)
    with pytest.raises(PrivacyError, match="uint8"):
        exact_traces(torch.sin, torch.ones(2, 2, dtype=torch.uint8))


def test_the_penalty_averages_to_the_trace():
    encoder, x = networks.mlp((6,), 8), torch.rand(1, 6)
    penalties = trace_penalty(encoder, x.expand(20_000, -1))
    assert penalties.mean().item() == pytest.approx(reference(encoder, x).item(), rel=0.05)


def test_the_penalty_has_the_gradient_of_the_trace():
    scales = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    penalties = trace_penalty(lambda x: x * scales, torch.rand(4, 3))
    penalties.mean().backward()
    assert penalties.tolist() == pytest.approx([14] * 4, rel=1e-4)
    assert scales.grad.tolist() == pytest.approx([2, -4, 6], rel=1e-4)
