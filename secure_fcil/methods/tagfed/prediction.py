"""A client's own model over all its tasks, with the task inferred."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from secure_fcil.methods.interface import State
from secure_fcil.methods.tagfed.groups import distance
from secure_fcil.methods.tagfed.network import Network


class TaskModel(nn.Module):
    """One task's sub-network, mixed with the server's model. Its classes are `columns` of all so far."""

    def __init__(
        self,
        network: Network,
        server: nn.Module | None,
        server_share: float,
        spread: State,
        columns: list[int],
    ) -> None:
        super().__init__()
        self.network, self.server, self._share = network, server if server_share else None, server_share
        self.spread, self.columns = spread, columns

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the logits."""
        features = self.network.encoder(x)
        logits = self.network.classifier(features)
        return features, logits.lerp(self.server(features), self._share) if self.server else logits


class PersonalModel(nn.Module):
    """Each task's logits are shifted so that the largest says how well the record fits that task.

    The top score then names a task and its class, and the order within a task's columns is the task's own.
    """

    def __init__(self, tasks: Sequence[TaskModel], classes: int) -> None:
        super().__init__()
        self.tasks, self._classes = nn.ModuleList(tasks), classes
        self._places = [(task.columns, task.spread) for task in tasks]
        self._by_distance = all(task.spread for task in tasks)

    def forward(self, x: Tensor) -> Tensor:
        scores = torch.full((x.shape[0], self._classes), -torch.inf, device=x.device)
        for task, (columns, spread) in zip(self.tasks, self._places, strict=True):
            features, logits = task(x)
            fit = (
                -distance(features, **spread).log1p() if self._by_distance else logits.log_softmax(1).amax(1)
            )
            shifted = logits + (fit - logits.amax(1))[:, None]
            scores[:, columns] = scores[:, columns].maximum(shifted)
        return scores
