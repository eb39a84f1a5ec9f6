"""What the clients and the server minimise."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from secure_fcil.methods.settings.tagfed import TagFedSettings
from secure_fcil.methods.tagfed.network import Network
from secure_fcil.privacy.dfil import trace_penalty

_PROBED_RECORDS = 8
# A release's noise follows the largest trace, which is several times the mean.
_TRACE_MARGIN = 4.0


def log_prior(counts: Tensor) -> Tensor:
    """Added to the logits in training, so that they are not bent towards the classes with more records.

    An absent class drops out of the softmax: its holder then neither learns it nor unlearns it.
    """
    return (counts.float() + 1e-6).log()


def distilled(
    logits: Tensor, teacher: Tensor, targets: Tensor, prior: Tensor, settings: TagFedSettings
) -> Tensor:
    """Each record's mix of cross-entropy and distillation: the paper's Eq. 1 and Eq. 2."""
    heat = settings.temperature
    softened = (logits / heat).log_softmax(1), (teacher.detach() / heat).log_softmax(1)
    divergence = heat**2 * kl_div(*softened, reduction="none", log_target=True).sum(1)
    return cross_entropy(logits + prior, targets, reduction="none").lerp(divergence, settings.distillation)


class ClientLoss(nn.Module):
    """`teacher` is the server's model of the task, once there is one. `dfil` makes training noise-aware."""

    def __init__(
        self,
        network: Network,
        teacher: nn.Module | None,
        prior: Tensor,
        dfil: float | None,
        settings: TagFedSettings,
    ) -> None:
        super().__init__()
        self.network = network.train()
        self._teacher = teacher.eval().requires_grad_(False) if teacher is not None else None
        self._prior, self._dfil, self._settings = prior, dfil, settings

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        features = self.network.encoder(x)
        logits = self.network.classifier(features)
        if self._teacher is None and self._dfil is None:
            return cross_entropy(logits + self._prior, targets, reduction="none")
        # The client's own predictions get no noise. Until the server has a model, its own stands in for it.
        sent = features if self._dfil is None else features + self._noise(x, features, self._dfil)
        taught = (self._teacher or self.network.classifier)(sent)
        if self._teacher is None:
            own = cross_entropy(logits + self._prior, targets, reduction="none")
        else:
            own = distilled(logits, taught, targets, self._prior, self._settings)
        # This keeps the features readable by the server's model, and so like those of other clients.
        readable = cross_entropy(taught + self._prior, targets, reduction="none")
        return own.lerp(readable, self._settings.alignment)

    def _noise(self, x: Tensor, features: Tensor, dfil: float) -> Tensor:
        """About a release's noise, on half of the records: the server's model also reads clean features.

        Its level is differentiable, so the encoder learns to lower its trace relative to its signal.
        """
        self.network.eval()
        trace = trace_penalty(self.network.encoder, x[:_PROBED_RECORDS]).mean()
        self.network.train()
        noise_std = (_TRACE_MARGIN * trace / (x[0].numel() * dfil) + 1e-12).sqrt()
        noised = torch.rand(len(x), *[1] * (features.ndim - 1), device=x.device) < 0.5
        return noise_std * noised * torch.randn_like(features)
