"""Group-wise knowledge aggregation: the server's model of each task, and which uploads train it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from secure_fcil.methods.interface import State
from secure_fcil.methods.settings.tagfed import TagFedSettings
from secure_fcil.methods.tagfed.losses import distilled, log_prior

ABSENT = -1e4
"""The uploaded logit of a class that the sub-network has no output for."""

Upload = tuple[Tensor, Tensor, Tensor]
"""One client's features, logits and labels, the last two by place among the task's classes."""

_SOFTENING = 100.0
_GRID = 4
_RIDGE = 1e-3


def group_of(logits: Tensor, columns: Sequence[Sequence[int]]) -> int:
    """The place of the task whose `columns` best match where one client's `logits` put their weight.

    They are softened first, so that a client that lacks some of a task's classes still joins its group.
    """
    tasks = torch.stack([torch.zeros(logits.shape[1]).index_fill(0, torch.tensor(own), 1) for own in columns])
    return int((normalize(tasks, dim=1) @ (logits / _SOFTENING).softmax(1).mean(0)).argmax())


def train_model(model: nn.Module, uploads: Sequence[Upload], settings: TagFedSettings) -> None:
    """Train a task's model on its group's rows.

    Each row is judged against its own client's class counts. Otherwise the model learns to tell clients by
    their encoders, and gives a client that holds one class that class for every input.
    """
    features, logits, targets = map(torch.cat, zip(*uploads, strict=True))
    # With one more of each class, rows still teach when every client holds a single class.
    counts = [(own.bincount(minlength=logits.shape[1]) + 1).expand(len(own), -1) for _, _, own in uploads]
    priors = log_prior(torch.cat(counts))
    optimizer = torch.optim.Adam(model.train().parameters(), settings.server_learning_rate)
    batches = math.ceil(len(targets) / settings.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.server_epochs * batches)
    for _ in range(settings.server_epochs):
        for rows in torch.randperm(len(targets)).tensor_split(batches):
            distilled(
                model(features[rows]), logits[rows], targets[rows], priors[rows], settings
            ).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def spread(features: Tensor) -> State:
    """The mean of a group's features and a matrix that whitens them. Empty if they would show single rows."""
    points = _points(features).double()
    if len(points) < max(16, 2 * points.shape[1]):
        return {}
    values, vectors = torch.linalg.eigh(torch.atleast_2d(points.T.cov()))
    whitening = vectors / (values + _RIDGE * values.mean() + 1e-12).sqrt()
    return {"mean": points.mean(0).float(), "whitening": whitening.float()}


def distance(features: Tensor, mean: Tensor, whitening: Tensor) -> Tensor:
    """Each record's squared Mahalanobis distance from a group's features, per dimension."""
    return ((_points(features) - mean.to(features)) @ whitening.to(features)).square().mean(1)


def _points(features: Tensor) -> Tensor:
    return (adaptive_avg_pool2d(features, _GRID) if features.ndim == 4 else features).flatten(1)
