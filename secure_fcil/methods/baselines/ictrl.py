"""i-CTRL (Tong et al., 2023): an encoder and a decoder play a game on coding rates. Classes become subspaces.

Uploads: FedAvg's, of both networks, and once a task each class's first and second moment of the codes.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from secure_fcil.methods.averaged import Averaged, Step, with_body
from secure_fcil.methods.averaging import Pace
from secure_fcil.methods.features import UnitFeatures, grown, one_hot
from secure_fcil.methods.interface import Context, Exchange, State, Totals
from secure_fcil.methods.settings.baselines import IctrlSettings
from secure_fcil.models.generators import generator
from secure_fcil.privacy.releases import Statistic

MOMENTS, MEANS, AXES, SPREADS = "class moments", "class means", "class axes", "class spreads"
_RELEASE = Statistic(name=MOMENTS, share=0, batch_size=256)
_REPLAYED_CLASSES = 16


def coding_rate(codes: Tensor) -> Tensor:
    """Of each set in [sets, records, width], at a precision of 1. Rows of zeros are not in their set."""
    counts = codes.detach().square().sum((1, 2), keepdim=True).clamp(min=1)
    gram = codes @ codes.mT if codes.shape[1] < codes.shape[2] else codes.mT @ codes
    scaled = torch.eye(gram.shape[1], device=codes.device) + codes.shape[2] / counts * gram
    return torch.linalg.cholesky(scaled).diagonal(dim1=1, dim2=2).log().sum(1)


def by_class(codes: Tensor, labels: Tensor) -> Tensor:
    return (labels.unique()[:, None] == labels)[..., None] * codes


def rate_reduction(codes: Tensor, labels: Tensor) -> Tensor:
    shares = labels.unique(return_counts=True)[1] / len(labels)
    return coding_rate(codes[None])[0] - shares @ coding_rate(by_class(codes, labels))


def rate_distance(first: Tensor, second: Tensor) -> Tensor:
    """The mean over the sets of what coding two versions apart saves."""
    return (
        coding_rate(torch.cat([first, second], dim=1)) - (coding_rate(first) + coding_rate(second)) / 2
    ).mean()


class Transcriber(nn.Module):
    def __init__(self, context: Context, latent: int, state: State) -> None:
        super().__init__()
        self.features = UnitFeatures(context)
        self.coder = nn.Linear(self.features.width, latent, bias=False)
        self.decoder = generator(latent, context.input_shape)
        self.to(context.device).load_state_dict(state, strict=False)

    def forward(self, x: Tensor) -> Tensor:
        return normalize(self.coder(self.features(x)), dim=1)


class _Subspaces(nn.Module):
    """Scores a class by what is left of a code outside its subspace."""

    means: Tensor
    axes: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        self.register_buffer("means", state[MEANS])
        self.register_buffer("axes", state[AXES])

    def forward(self, codes: Tensor) -> Tensor:
        offsets = codes[None] - self.means[:, None]
        residuals = offsets.square().sum(2) - (offsets @ self.axes.transpose(1, 2)).square().sum(2)
        return -16 * residuals.T


class Ictrl(Averaged[IctrlSettings]):
    Settings = IctrlSettings
    summary = "Closed-loop transcription: classes are subspaces, replayed through a decoder."
    protections = frozenset({"encryption"})
    refusals: ClassVar = {"dp": "a coding rate ties a batch's records together, which breaks clipping"}

    def __init__(self, settings: IctrlSettings, context: Context) -> None:
        self.latent = settings.latent or (32 if context.planned_classes <= 16 else 128)
        resolved = settings.model_copy(
            update={"latent": self.latent, "components": min(settings.components, self.latent)}
        )
        super().__init__(resolved, with_body(context, settings.hidden))

    def pace(self) -> Pace:
        """The encoder drifts from the old classes with each step, and few classes mean many steps on each."""
        return replace(super().pace(), plain=min(1e-3, max(2e-4, self.context.planned_classes * 2e-5)))

    def network(self, task: int, state: State) -> Transcriber:
        return Transcriber(self.context, self.latent, state)

    def initial_state(self) -> State:
        axes = torch.zeros(0, self.settings.components, self.latent)
        return self.initial | {MEANS: axes[:, 0], AXES: axes, SPREADS: axes[..., 0]}

    def closing(self, task: int) -> list[Exchange]:
        moments = self.context.record_sum(len(self.context.rows(task)), self.latent + 1, self.latent + 1)
        return [Exchange(MOMENTS, task, {MOMENTS: moments}, (_RELEASE,))]

    def train(self, model: Transcriber, step: Step) -> None:
        settings = self.settings
        means, axes, spreads = (step.state[name].to(self.context.device) for name in (MEANS, AXES, SPREADS))
        known = means.any(1).nonzero()[:, 0]

        def loss(x: Tensor, y: Tensor) -> Tensor:
            codes, rows = model(x), step.row_of[y]
            decoded = model.decoder(codes.detach())
            # The gradient changes sign here: the decoder lowers what the encoder raises.
            again = model(2 * decoded.detach() - decoded)
            gain = settings.transcription_weight * rate_distance(by_class(codes, rows), by_class(again, rows))
            gain = gain + rate_reduction(again, rows)
            if len(known):
                old = known[torch.randperm(len(known))[:_REPLAYED_CLASSES]]
                draws = torch.randn(len(old), settings.replayed, settings.components, device=x.device)
                stored = normalize(means[old, None] + (draws * spreads[old, None]) @ axes[old], dim=2)
                recalled = model(model.decoder(stored.flatten(0, 1))).view_as(stored)
                gain = gain - settings.memory_weight * rate_distance(stored, recalled)
                codes, rows = (
                    torch.cat([codes, stored.flatten(0, 1)]),
                    torch.cat([rows, old.repeat_interleave(settings.replayed)]),
                )
            return -(gain + rate_reduction(codes, rows)).expand(len(x))

        step.fit(model, loss)

    def upload(self, step: Step) -> State:
        if step.exchange.name != MOMENTS:
            return super().upload(step)
        model, classes = self.network(step.task, step.state).eval(), self.context.curriculum.tasks[step.task]

        def factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            codes = pad(model(x), (0, 1), value=1.0)
            return (one_hot(y, classes)[..., None] * codes[:, None]).flatten(1), codes

        return {MOMENTS: step.data.sum(_RELEASE, factors).view(step.exchange.uploads[MOMENTS].shape)}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name != MOMENTS:
            return super().combine(exchange, state, totals)
        moments = totals[MOMENTS] / totals[MOMENTS][:, -1:, -1:].clamp(min=1)
        means, top = moments[:, -1, :-1], slice(-self.settings.components, None)
        values, vectors = torch.linalg.eigh(moments[:, :-1, :-1] - means[:, :, None] * means[:, None])
        found = {MEANS: means, AXES: vectors[..., top].mT, SPREADS: values[:, top].clamp(min=0).sqrt()}
        changes = {name: grown(state[name], len(self.context.arrived(exchange.task))) for name in found}
        present = means.any(1)
        for name, value in found.items():
            changes[name][torch.tensor(self.context.rows(exchange.task))[present]] = value[present].float()
        return changes

    def predictor(self, task: int, state: State) -> nn.Module:
        return nn.Sequential(self.network(task, state), _Subspaces(state).to(self.context.device))
