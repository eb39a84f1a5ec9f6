"""The baselines' keys, beside those of local training. docs/baselines.md describes each."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from secure_fcil.methods.settings.training import Rate, TrainingSettings, Weight

Share = Annotated[float, Field(ge=0, le=1)]
SampleRate = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[int, Field(ge=0, le=100_000)]
Size = Annotated[int, Field(ge=1, le=8192)]


class FedProxSettings(TrainingSettings):
    mu: Weight = 0.01


class EwcSettings(TrainingSettings):
    fisher_weight: Weight = 100.0
    fisher_cap: Rate = 1e-2
    fisher_sample_rate: SampleRate = 0.1


class LwfSettings(TrainingSettings):
    """DP-SGD takes far longer steps, at which the plain weight is unstable."""

    distillation_weight: Weight = 3.0
    dp_distillation_weight: Weight = 0.3

    def distillation(self, *, private: bool) -> float:
        return self.dp_distillation_weight if private else self.distillation_weight


class ExemplarSettings(TrainingSettings):
    memory: PositiveInt = 2000


class IcarlSettings(ExemplarSettings):
    distillation_weight: Weight = 1.0


class GlfcSettings(ExemplarSettings):
    perturbation_steps: Count = 50
    inversion_steps: Count = 100


class LgaSettings(GlfcSettings):
    warm_up: Share = 0.6


class BodySettings(TrainingSettings):
    hidden: Size = 256


class PackNetSettings(BodySettings):
    first_pruning: Share = 0.5
    pruning: Share = 0.75
    retraining_rounds: Count = 2


class TargetSettings(LwfSettings):
    dp_distillation_weight: Weight = 0.1
    synthesis_rounds: Size = 12
    warm_up_rounds: Count = 4
    synthesis_batch: int = Field(128, ge=2, le=8192)
    synthesis_steps: Size = 10

    @model_validator(mode="after")
    def _student_trains(self) -> Self:
        if self.warm_up_rounds >= self.synthesis_rounds:
            raise ValueError("warm_up_rounds must be below synthesis_rounds, or the student never trains")
        return self


class FedSpaceSettings(TrainingSettings):
    prototype_weight: Weight = 1.0
    representation_weight: Weight = 0.01
    prototype_rate: SampleRate = 0.5
    server_rate: SampleRate = 0.5
    pretraining_steps: Count = 100
    rotations: bool = True


class FedWeitSettings(BodySettings):
    sparsity_weight: Weight = 1e-4
    unsent: float = Field(0.3, ge=0, lt=1)
    threshold: Weight = 1e-3
    foreign: Count = 4


class FedKnowSettings(TrainingSettings):
    knowledge: SampleRate = 0.1
    signature_tasks: Count = 10
    margin: Weight = 0.5


class TransformerSettings(TrainingSettings):
    rounds: int = Field(3, ge=1, le=10_000)
    epochs: PositiveInt = 1
    batch_size: PositiveInt = 32
    dp_steps: int = Field(8, ge=1, le=10_000)
    blocks: PositiveInt = 2


class L2pSettings(TransformerSettings):
    pool: Size = 10
    length: Size = 2
    chosen: Size = 4
    pull_weight: Weight = 1.0

    @model_validator(mode="after")
    def _pool_suffices(self) -> Self:
        if self.chosen > self.pool:
            raise ValueError("chosen must be at most pool")
        return self


class PiLoraSettings(TransformerSettings):
    rank: Size = 4
    compactness_weight: Weight = 0.001
    sparsity_weight: Weight = 0.0001
    orthogonality_weight: Weight = 0.5


class InfLoraSettings(TransformerSettings):
    rank: Size = 10
    energy: Share = 0.95


class RemindSettings(BodySettings):
    cut: Count | None = None
    codebooks: Size = 32
    codebook_rounds: Size = 5
    memory: PositiveInt = 10_000
    replayed: Size = 50
    mixup: Weight = 0.1
    stream_rounds: Size = 1


class RemindPlusSettings(RemindSettings):
    channels: Size | None = None
    autoencoder_rounds: Size = 2


class IctrlSettings(BodySettings):
    epochs: PositiveInt = 1
    latent: Size | None = None
    components: Size = 4
    replayed: Size = 8
    transcription_weight: Weight = 10.0
    memory_weight: Weight = 30.0
