"""model.json, which says what an exported model takes and gives. docs/export.md describes every field."""

import hashlib
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from secure_fcil.config import Scale
from secure_fcil.data.schema import Column
from secure_fcil.errors import DataError
from secure_fcil.reporting.stored import load_stored

CARD, WEIGHTS, PROGRAM = "model.json", "model.safetensors", "model.pt2"
FORMAT_VERSION = 1


class _Fields(BaseModel):
    """Unknown fields are ignored, so a later version can add some without a new format number."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Preprocessing(_Fields):
    """`scaling` is for information: the model applies it itself."""

    kind: Literal["image", "table", "vector"]
    shape: tuple[PositiveInt, ...]
    dtype: Literal["float32", "float64"]
    columns: tuple[Column, ...] = ()
    scaling: dict[str, Scale] = Field(default_factory=dict)
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="after")
    def _shape_fits(self) -> Self:
        width = sum(1 if column.categories is None else len(column.categories) for column in self.columns)
        if len(self.shape) != (3 if self.kind == "image" else 1):
            raise ValueError(f"the shape {list(self.shape)} does not fit the kind {self.kind!r}")
        if self.kind == "table" and self.shape != (width,):
            raise ValueError(f"the shape {list(self.shape)} does not fit the columns")
        return self


class Guarantees(_Fields):
    """The privacy settings of the training. None means off."""

    encryption: bool
    epsilon: float | None
    delta: float | None
    dfil: float | None
    dfil_by_client: dict[str, float]
    dfil_scope: str
    dfil_statistic: str
    public_counts: bool


class Card(_Fields):
    format_version: Literal[1] = 1
    method: str
    client: str | None
    tasks: PositiveInt
    classes: tuple[str, ...] = Field(min_length=1)
    preprocessing: Preprocessing
    guarantees: Guarantees
    sha256: dict[str, str]
    versions: dict[str, str]

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / CARD).is_file():
            raise DataError(f"{folder} holds no {CARD}. Give the --out folder of `secure-fcil export`.")
        return load_stored(cls, folder / CARD, FORMAT_VERSION, "export the model again")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
