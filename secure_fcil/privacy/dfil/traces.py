"""Each record's trace, the squared Frobenius norm of its Jacobian: exact, estimated, and as a loss term."""

import math

import torch
from torch import Tensor

from secure_fcil.privacy.dfil.encoders import Encoder, check_inputs
from secure_fcil.privacy.dfil.jacobians import BLOCK, Jacobians, Linearised
from secure_fcil.privacy.noise import NoiseSource


def exact_traces(encoder: Encoder, x: Tensor) -> Tensor:
    """Float64 traces on the device of `x`, at one pass for each value on the encoder's narrower side."""
    check_inputs(x)
    if len(x) == 0:
        return x.new_zeros(0, dtype=torch.float64)
    return Jacobians(encoder, x).measure(sum_of_squares).to(x.device)


def estimated_traces(encoder: Encoder, x: Tensor, probes: int) -> tuple[Tensor, Tensor]:
    """Unbiased estimates of the traces and their standard errors, at one backward pass for each probe.

    The errors come from the same probes, so with few probes and a low rank they can be far too small.
    `calibrate` does not rely on them.
    """
    check_inputs(x)
    if probes < 2:
        raise ValueError(f"A standard error needs at least 2 probes, not {probes}.")
    if len(x) == 0:
        return x.new_zeros(0, dtype=torch.float64), x.new_zeros(0, dtype=torch.float64)

    def squares(graph: Linearised) -> Tensor:
        counts = [min(BLOCK, probes - start) for start in range(0, probes, BLOCK)]
        return torch.cat([squared_norms(probe(graph, count)) for count in counts], dim=1)

    samples = Jacobians(encoder, x).measure(squares).to(x.device)
    return samples.mean(1), samples.std(1) / math.sqrt(probes)


def trace_penalty(encoder: Encoder, x: Tensor, *, step: float = 0.01) -> Tensor:
    """A one-probe estimate of each trace that is differentiable in the weights, for noise-aware training.

    It is a central difference, `step` each way in every input value, and costs two forward passes. It
    protects nothing, so its signs come from torch's global generator, as dropout's do.
    """
    check_inputs(x)
    if not 0 < step < math.inf:
        raise ValueError(f"The step must be positive and finite, not {step}.")
    move = step * (2 * (torch.rand_like(x) < 0.5).to(x.dtype) - 1)
    slope = (encoder(x + move) - encoder(x - move)) / (2 * step)
    return slope.unsqueeze(-1).flatten(1).square().sum(1)


def sum_of_squares(graph: Linearised) -> Tensor:
    """The exact traces, by columns if they are fewer and the encoder allows it, or else by rows."""
    push = graph.pusher() if graph.inputs < graph.outputs else None
    multiply, size = (push, graph.inputs) if push else (graph.pull, graph.outputs)
    blocks = (torch.nn.functional.one_hot(places, size) for places in torch.arange(size).split(BLOCK))
    return torch.stack([squared_norms(multiply(block)).sum(1) for block in blocks]).sum(0)


def probe(graph: Linearised, count: int) -> Tensor:
    """J^T v for `count` new standard normal vectors v. The mean of each squared norm is the trace."""
    return graph.pull(NoiseSource().normal((count, graph.outputs)))


def squared_norms(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1).square()
