"""pFedMxF's keys."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from secure_fcil.methods.settings.training import TrainingSettings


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
