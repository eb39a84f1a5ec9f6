"""A client's round: cross-entropy over the task's classes, on its own frequencies and the task's head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from secure_fcil.methods.pfedmxf.encoder import Encoder
from secure_fcil.privacy.releases import PrivateData, Sgd, Training

# Sets the head's pace against the adapters', which share a learning rate.
_HEAD_SCALE = 8.0


def train(
    data: PrivateData,
    release: Training,
    encoder: Encoder,
    frequencies: Tensor,
    weight: Tensor,
    *,
    row_of: Tensor,
    log_prior: Tensor,
    count: float,
) -> tuple[Tensor, Tensor]:
    """The change of the spectrum on `frequencies`, and the trained head. `encoder` is used up."""
    adapters = encoder.attach(frequencies) if len(frequencies) else []
    head = nn.Linear(weight.shape[1], len(weight), bias=False, device=row_of.device)
    head.load_state_dict({"weight": weight / _HEAD_SCALE})
    model, offsets = nn.Sequential(encoder, head), log_prior.to(row_of.device)
    if isinstance(release, Sgd):
        # A value layer's gradient is several times a query layer's, and no one rate suits both unclipped.
        for adapter in adapters:
            adapter.coefficients.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))

    def loss(x: Tensor, y: Tensor) -> Tensor:
        # The offsets explain the client's label skew, so that the weights need not learn it.
        return cross_entropy(_HEAD_SCALE * model(x) + offsets, row_of[y], reduction="none")

    data.fit(release, model, loss, count=count)
    change = torch.zeros(len(encoder.layers), len(frequencies))
    for row, adapter in enumerate(adapters):
        change[row] = adapter.scale * adapter.coefficients.detach()
    return change, _HEAD_SCALE * head.weight.detach().cpu()
