"""HR's keys under [method]."""

from typing import Literal

from pydantic import Field, PositiveInt

from secure_fcil.methods.settings.training import TrainingSettings, Weight


class HrSettings(TrainingSettings):
    """docs/hr.md describes each key."""

    learning_rate_decay: float = Field(0.2, gt=0, le=1)
    max_gradient_norm: float = Field(3.0, gt=0, le=1e9)
    latent: int | None = Field(None, ge=1, le=4096)
    hidden: int = Field(64, ge=1, le=8192)

    reconstruction_weight: Weight = 15.0
    kl_weight: Weight = 0.02
    clustering_weight: Weight = 1.0
    contrast_weight: Weight = 4.0
    distillation_weight: Weight = 0.1

    placement: Literal["lennard-jones", "coulomb"] = "lennard-jones"
    spacing: float = Field(1.0, ge=1e-3, le=1e3)
    align: bool = True

    exemplars: Literal["latent", "raw", "none"] = "latent"
    memory_bytes: int = Field(2**20, ge=1, le=2**40)
    exemplars_per_class: PositiveInt = 200
    global_replay: bool = True
    replay_batch_size: int = Field(64, ge=1, le=65_536)
    replay_noise: float = Field(0.45, ge=0, le=100)
    centroid_spread: float = Field(0.6, ge=0, le=100)
    recentre: bool = True
