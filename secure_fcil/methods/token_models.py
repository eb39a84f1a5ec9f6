"""What L2P, PILoRA and InfLoRA share: a frozen transformer's last blocks, and low-rank branches."""

import torch
from torch import Tensor, nn

from secure_fcil.config import Section
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError
from secure_fcil.methods.averaged import Averaged
from secure_fcil.methods.averaging import Pace
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.interface import Context
from secure_fcil.methods.settings.baselines import TransformerSettings
from secure_fcil.models.backbones import Backbone
from secure_fcil.models.blocks import LastBlocks, cut, depth


class OnTransformer[S: TransformerSettings](Averaged[S]):
    trains_backbone = False

    @classmethod
    def divide(
        cls, settings: Section, backbone: Backbone, schema: Schema
    ) -> tuple[Backbone, Backbone] | None:
        available, wanted = depth(backbone), getattr(settings, "blocks", 0)
        if available and wanted > available:
            raise ConfigError(
                f"method.blocks = {wanted}, but {backbone.name} has only {available}. Lower it."
            )
        return cut(backbone, wanted, schema.shape) if available else None

    def __init__(self, settings: S, context: Context) -> None:
        if not isinstance(context.backbone.module, LastBlocks):
            raise ConfigError(
                f"{type(self).__name__.lower()} works on tokens, and {context.backbone.name} gives none. "
                "Set model.backbone to a DINOv2 or a ViT, such as 'hf:facebook/dinov2-small', and leave "
                "privacy.dfil off."
            )
        super().__init__(settings, context)
        self.blocks: LastBlocks = context.backbone.module

    def pace(self) -> Pace:
        return Pace(0.004, 0.05, 0.005)


class LowRank(nn.Module):
    """A frozen square layer plus (up + old_up) (down + old_down). `up` starts at zero."""

    old_down: Tensor
    old_up: Tensor

    def __init__(self, layer: nn.Module, width: int, rank: int) -> None:
        super().__init__()
        self.layer, self.down, self.up = (
            layer,
            nn.Linear(width, rank, bias=False),
            nn.Linear(rank, width, bias=False),
        )
        nn.init.zeros_(self.up.weight)
        self.register_buffer("old_down", torch.zeros(rank, width))
        self.register_buffer("old_up", torch.zeros(width, rank))

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.down(x) + x @ self.old_down.T
        return self.layer(x) + self.up(narrow) + narrow @ self.old_up.T


def add_branches(model: Classifier, names: list[str], width: int, rank: int) -> list[LowRank]:
    branches = [
        LowRank(model.get_submodule(name), width, rank).to(model.head.weight.device) for name in names
    ]
    for name, branch in zip(names, branches, strict=True):
        model.set_submodule(name, branch)
    return branches
