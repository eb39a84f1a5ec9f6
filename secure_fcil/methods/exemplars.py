"""A client's memory of whole records, chosen by herding (Rebuffi et al., 2017). None of it is sent."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from secure_fcil.methods.averaged import Averaged, Step
from secure_fcil.methods.interface import State
from secure_fcil.methods.settings.baselines import ExemplarSettings
from secure_fcil.privacy.releases import Encodings

VALUES, LABELS = "exemplars", "exemplar labels"
CANDIDATES = Encodings(name="exemplars", per_class=2000, once=True)
HERDING = "herding lets one record displace others from the memory, which is then replayed without noise"
_BATCH = 256

BatchLoss = Callable[[Tensor, Tensor, bool], Tensor]
"""(inputs, labels, whether they are replayed) -> one loss per record."""


@torch.no_grad()
def in_parts(function: Callable[[Tensor], Tensor], values: Tensor, device: torch.device) -> Tensor:
    return torch.cat([function(part.to(device)).cpu() for part in values.split(_BATCH)])


def herd(features: Tensor, count: int) -> Tensor:
    """Each pick is the one that brings the mean of the picks nearest to the mean of all."""
    mean, gram = features.mean(0), features @ features.T
    gain, lengths = features @ mean, gram.diagonal() / 2
    scores, picks = gain - lengths, []
    for _ in range(min(count, len(features))):
        picks.append(pick := int(scores.argmax()))
        scores += gain - gram[pick]
        scores[pick] = -torch.inf
    return torch.tensor(picks, dtype=torch.int64)


def class_places(labels: Tensor) -> list[Tensor]:
    return [(labels == label).nonzero()[:, 0] for label in labels.unique()]


class Rehearsing[S: ExemplarSettings](Averaged[S]):
    """Under dFIL a record is noised first, and herding and replay see only the noised copy."""

    protections = frozenset({"encryption", "dfil"})
    keeps_teacher = True

    def codec(self, task: int, state: State) -> tuple[nn.Module, None]:
        return nn.Identity(), None

    def remember(self, step: Step) -> None:
        """Herd the task's records, and cut each class's list to an equal part of the memory."""
        values, labels, _ = step.data.rows(CANDIDATES, nn.Identity())
        old_values, old_labels = step.local.get(VALUES, values[:0]), step.local.get(LABELS, labels[:0])
        each = self.settings.memory // max(1, len(torch.cat([old_labels, labels]).unique()))
        encode = self.network(step.task, step.state).eval().features
        herded = (
            own[herd(in_parts(encode, values[own], self.context.device), each)]
            for own in class_places(labels)
        )
        new = torch.cat([labels[:0], *herded])
        values, labels = torch.cat([old_values, values[new]]), torch.cat([old_labels, labels[new]])
        kept = torch.cat([labels[:0], *(own[:each] for own in class_places(labels))])
        step.local[VALUES], step.local[LABELS] = values[kept], labels[kept]
        step.data.retain(new[kept[kept >= len(old_labels)] - len(old_labels)])

    def fit_with_replay(self, model: nn.Module, step: Step, loss: BatchLoss) -> None:
        """Each step adds a batch of exemplars, weighted as in the union of the records and the memory."""
        if not len(step.local.get(LABELS, ())):
            return step.fit(model, lambda x, y: loss(x, y, False))
        values, labels = (step.local[name].to(self.context.device) for name in (VALUES, LABELS))
        share = len(labels) / (len(labels) + float(step.local["records"]))

        def replay() -> Tensor:
            chosen = torch.randint(len(labels), (self.settings.batch_size,))
            return share * loss(values[chosen], labels[chosen], True).mean()

        return step.fit(model, lambda x, y: (1 - share) * loss(x, y, False), penalty=replay)
