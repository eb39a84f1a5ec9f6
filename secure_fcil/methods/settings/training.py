"""The keys of local training, which most methods share, and FedProK's."""

from typing import Annotated

from pydantic import Field, PositiveInt

from secure_fcil.config import Section

Weight = Annotated[float, Field(ge=0, le=1e6)]
Rate = Annotated[float, Field(ge=1e-12, le=1e6)]


class TrainingSettings(Section):
    """Keys that start with `dp_` apply under DP, in place of all but rounds and weight_decay."""

    rounds: int = Field(5, ge=1, le=10_000)
    epochs: PositiveInt = 2
    batch_size: PositiveInt = 64
    learning_rate: Rate | None = None
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0, le=1)
    dp_steps: int = Field(16, ge=1, le=10_000)
    dp_sample_rate: float = Field(0.125, ge=1e-6, le=1)
    dp_clip_norm: Rate = 4.0
    dp_learning_rate: Rate | None = None
    dp_momentum: float = Field(0.0, ge=0, lt=1)


class FedProKSettings(TrainingSettings):
    translations: int = Field(8, ge=0, le=256)
