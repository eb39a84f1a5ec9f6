"""Labels inputs with an exported model, and writes the labels as CSV."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import torch

from secure_fcil.data.records import Records
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.files import replacing
from secure_fcil.reporting.formats import csv_cell
from secure_fcil.reporting.stored import writing
from secure_fcil.serving.card import CARD, WEIGHTS, Card, sha256
from secure_fcil.serving.graph import Graph
from secure_fcil.serving.inputs import open_inputs

# A backbone may enlarge an image, so its size says little about the memory that a batch takes.
_IMAGES_AT_ONCE, _ROWS_AT_ONCE = 32, 1024
_HEADERS = {"file": "file,class,score", "row": "row,class,score"}


@dataclass(frozen=True)
class Predictions:
    """For each of `records`, a file's name or a row's number from 1, the best class and its score.

    Scores are not probabilities. `notes` say what was skipped or assumed.
    """

    records: Sequence[str] | range
    classes: list[str]
    scores: np.ndarray
    notes: tuple[str, ...]

    def write(self, file: TextIO) -> None:
        print(_HEADERS["row" if isinstance(self.records, range) else "file"], file=file)
        csv.writer(file, lineterminator="\n").writerows(
            (csv_cell(record), csv_cell(name), f"{score:.6g}")
            for record, name, score in zip(self.records, self.classes, self.scores, strict=True)
        )


def predict_path(folder: Path, path: Path, out: Path | None, decimal: str | None) -> Predictions:
    if decimal not in (None, ".", ","):
        raise ConfigError(f'--decimal is {decimal!r}, which is no decimal mark. Give "." or ",".')
    if out is not None:
        _check_free(out)
    card = Card.load(folder)
    with _using(folder):
        if sha256(folder / WEIGHTS) != card.sha256.get(WEIGHTS):
            raise ValueError(f"{WEIGHTS} is not the one that {CARD} describes")
        graph = Graph.load(folder / WEIGHTS)
    form = card.preprocessing.model_copy(update={"decimal": decimal or card.preprocessing.decimal})
    notes: list[str] = []
    names, batches = open_inputs(path, form, notes)
    classes: list[str] = []
    best = []
    for batch in batches:
        records = Records.of(batch, np.zeros(len(batch)))
        for part in records.split(_IMAGES_AT_ONCE if form.kind == "image" else _ROWS_AT_ONCE):
            x = torch.from_numpy(part.stored()) if form.kind == "table" else part.read()[0]
            with _using(folder), torch.inference_mode():
                scores, labels = graph(x).reshape(len(x), len(card.classes)).float().max(dim=1)
            classes += [card.classes[label] for label in labels.tolist()]
            best.append(scores.numpy())
    if not classes:
        raise DataError(f"{path} holds no records. Check that it is the right source.")
    predictions = Predictions(
        names or range(1, len(classes) + 1), classes, np.concatenate(best), tuple(notes)
    )
    if (wrong := np.flatnonzero(~np.isfinite(predictions.scores))).size:
        raise DataError(
            f"The model gives no finite score for record {predictions.records[int(wrong[0])]} of {path}. "
            "Check that its values are in the units of the training data."
        )
    if out is not None:
        # A file's name need not be valid Unicode.
        with (
            writing(out),
            replacing(out) as temporary,
            temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            predictions.write(file)
    return predictions


def _check_free(out: Path) -> None:
    """Only an empty file or earlier predictions are replaced."""
    with writing(out):
        if not out.exists():
            return
        if out.is_file():
            with out.open(encoding="utf-8", errors="replace") as file:
                if file.readline(100).removesuffix("\n") in _HEADERS.values() or not out.stat().st_size:
                    return
    raise ConfigError(f"{out} exists, and is not a file of predictions. Choose another --out.")


@contextmanager
def _using(folder: Path) -> Iterator[None]:
    """The folder may come from anyone, so its graph can fail in any way."""
    try:
        yield
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise DataError(
            f"The model in {folder} cannot be used: {reason}. Copy the whole folder, or export it again."
        ) from error
