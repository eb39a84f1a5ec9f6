"""The method's keys."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from secure_fcil.config import Section
from secure_fcil.errors import ConfigError
from secure_fcil.methods.averaging import TrainingSettings
from secure_fcil.models.backbones import Backbone
from secure_fcil.models.blocks import depth

_DEFAULT_BLOCKS = 2


class PFedMxFSettings(TrainingSettings):
    """A key that is None gets a value that suits the backbone and the privacy settings."""

    rounds: int = Field(3, ge=1, le=10_000)
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 32
    blocks: int | None = Field(None, ge=0)
    frequencies: int | None = Field(None, ge=0)
    frequency_sets: Literal["shared", "disjoint"] | None = None
    capacities: list[Annotated[float, Field(gt=0, le=1)]] | None = None
    refit: bool | None = None
    ridge: PositiveFloat = 0.3
    own_weight: float = Field(0.3, ge=0, le=1)
    dp_training_share: float = Field(0.1, ge=0.01, le=0.9)


def blocks_to_adapt(settings: Section, backbone: Backbone) -> int:
    available, wanted = depth(backbone), getattr(settings, "blocks", None)
    if wanted is None:
        return min(_DEFAULT_BLOCKS, available)
    if wanted > available:
        raise ConfigError(
            f"method.blocks = {wanted}, but the backbone {backbone.name} has {available} blocks that can be "
            "adapted. Lower it or remove it. Only DINOv2 and ViT models from 'hf:' have any."
        )
    return wanted
