"""Features of unit length, so that one record's part in any statistic has a public bound."""

import copy

import torch
from torch import Tensor, nn

from secure_fcil.methods.interface import Context

# With fewer values than this, a vector's length is too large a part of what it says to be dropped.
_NARROW = 64


class UnitFeatures(nn.Module):
    """A copy of the backbone, on the device, whose outputs are scaled to length 1.

    A table's row or a narrow vector first gets a constant appended, so that its length is not lost.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(context.backbone.module).to(context.device)
        features = context.backbone.features
        self.anchor = 0.0
        if context.schema.kind == "table" and context.backbone.name == "identity":
            self.anchor = features**0.5  # The usual length of a row of standardised columns.
        elif features < _NARROW:
            self.anchor = 1.0
        self.width = features + bool(self.anchor)

    def forward(self, x: Tensor) -> Tensor:
        features = self.backbone(x)
        if self.anchor:
            features = torch.cat([features, features.new_full((features.shape[0], 1), self.anchor)], dim=1)
        return nn.functional.normalize(features, dim=1)


def one_hot(labels: Tensor, classes: tuple[int, ...]) -> Tensor:
    """A column for each of `classes`."""
    return (labels[:, None] == labels.new_tensor(classes)).float()


def grown(rows: Tensor, count: int) -> Tensor:
    """A copy of `rows`, filled up to `count` with rows of zeros."""
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])
