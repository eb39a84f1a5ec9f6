"""Writes a model's folder."""

import os
from importlib.metadata import version
from pathlib import Path

import torch

from secure_fcil.config import Scale
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.federation.trained import Trained
from secure_fcil.files import replacing
from secure_fcil.reporting.stored import save_stored, writing
from secure_fcil.serving.card import CARD, PROGRAM, WEIGHTS, Card, Guarantees, Preprocessing, sha256
from secure_fcil.serving.tracing import Whole, trace


def write_model(trained: Trained, out: Path) -> Path:
    """Write model.safetensors, model.pt2 and model.json. Only an earlier export is ever replaced."""
    with writing(out):
        _check_free(out)
    whole = Whole(trained)
    graph, program = trace(whole)
    with writing(out), replacing(out / WEIGHTS) as weights, replacing(out / PROGRAM) as archive:
        graph.save(weights)
        with archive.open("wb") as file:
            torch.export.save(program, file)
        # The card lands first. After a crash, its digests show that the other files are not its own.
        save_stored(_card(trained, whole, {WEIGHTS: sha256(weights), PROGRAM: sha256(archive)}), out / CARD)
    return out


def _check_free(out: Path) -> None:
    if taken := [name for name in (CARD, WEIGHTS, PROGRAM) if os.path.lexists(out / name)]:
        try:
            Card.load(out)
        except DataError:
            raise ConfigError(
                f"{out} already holds a {taken[0]}, which is not from an export that this version can read. "
                "Choose another --out, or move the file."
            ) from None


def _card(trained: Trained, whole: Whole, digests: dict[str, str]) -> Card:
    config, schema, state = trained.program.config, trained.program.context.schema, trained.state
    scaling = {
        name: Scale(mean=float(state["scale.mean"][place]), std=float(state["scale.std"][place]))
        for place, name in enumerate(schema.numeric_columns)
    }
    privacy = config.privacy.model_dump() | ({} if config.privacy.epsilon else {"delta": None})
    return Card(
        method=config.method.name,
        client=trained.program.clients[trained.own[1]] if trained.own else None,
        tasks=trained.task + 1,
        classes=tuple(schema.classes[label] for label in whole.labels),
        preprocessing=Preprocessing(
            kind=schema.kind,
            shape=schema.shape,
            dtype="float64" if whole.dtype == torch.float64 else "float32",
            columns=schema.columns,
            scaling=scaling,
            decimal=config.data.decimal,
        ),
        guarantees=Guarantees(**privacy),
        sha256=digests,
        versions={name: version(name) for name in ("secure-fcil", "torch")},
    )
