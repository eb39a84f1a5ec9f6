"""result.json, the record of a finished run. docs/results-format.md describes every field."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, model_validator

from secure_fcil.reporting.metrics import Accuracy, Fraction
from secure_fcil.reporting.stored import load_stored, save_stored

FILE_NAME = "result.json"
FORMAT_VERSION = 1


class ClientResult(BaseModel):
    """`records` has the client's number of training records at each step."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    records: list[NonNegativeInt]
    epsilon: NonNegativeFloat | None = None
    dfil_spent: NonNegativeFloat | None = None
    own_accuracy: Fraction | None = None
    personal_accuracy: Fraction | None = None


class Result(Accuracy):
    """Unknown fields are ignored, so a later version can add some without a new format number."""

    format_version: Literal[1] = 1
    method: str
    local_forgetting: float | None = None
    global_forgetting: float | None = None
    epsilon: NonNegativeFloat | None
    delta: NonNegativeFloat | None
    dfil_spent: NonNegativeFloat | None
    encrypted: bool
    bytes_up: NonNegativeInt
    bytes_down: NonNegativeInt
    seconds: NonNegativeFloat
    tasks: list[list[str]]
    public: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    clients: list[ClientResult] = Field(default_factory=list)
    config: dict[str, Any] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _one_entry_per_step(self) -> Self:
        steps = len(self.tasks)
        if steps == 0:
            raise ValueError("tasks is empty")
        if [len(row) for row in self.accuracy_matrix] != list(range(1, steps + 1)):
            raise ValueError(f"accuracy_matrix is not a lower triangle of {steps} rows")
        lengths = {
            "accuracy_curve": len(self.accuracy_curve),
            "stability_curve": len(self.stability_curve),
            "plasticity_curve": len(self.plasticity_curve),
        } | {f"records of {client.name!r}": len(client.records) for client in self.clients}
        for name, length in lengths.items():
            if length != steps:
                raise ValueError(f"{name} has {length} entries for {steps} tasks")
        return self

    def save(self, directory: Path | str) -> Path:
        return save_stored(self, Path(directory) / FILE_NAME)

    @classmethod
    def load(cls, directory: Path | str) -> Self:
        return load_stored(cls, Path(directory) / FILE_NAME, FORMAT_VERSION)
