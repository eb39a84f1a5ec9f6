"""TagFed's keys of [method]. docs/tagfed.md describes each."""

from typing import Literal

from pydantic import Field, PositiveInt

from secure_fcil.config import Section
from secure_fcil.methods.settings.training import Rate


class TagFedSettings(Section):
    rounds: int = Field(2, ge=1, le=10_000)
    epochs: PositiveInt = 2
    batch_size: PositiveInt = 64
    learning_rate: Rate = 0.03
    momentum: float = Field(0.9, ge=0, lt=1)

    tracing: bool = True
    capacity: int | None = Field(None, ge=1, le=10_000)
    mask_learning_rate: float = Field(1e-4, ge=0, le=1)

    cut: PositiveInt = 1
    compression: int | None = Field(None, ge=0, le=4096)
    noise_aware: bool = True
    records_per_class: PositiveInt = 200

    aggregation: bool = True
    grouping: Literal["task", "logits"] = "task"
    server_epochs: PositiveInt = 10
    server_learning_rate: Rate = 0.003
    distillation: float = Field(0.1, ge=0, le=1)
    temperature: float = Field(5.0, ge=0.1, le=100)
    alignment: float = Field(0.5, ge=0, lt=1)
    server_share: float = Field(0.5, ge=0, le=1)
    inference: Literal["distance", "confidence"] = "distance"
