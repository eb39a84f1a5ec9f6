"""The commands that use a trained model."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import secure_fcil

_MOST_NOTES = 20


def export(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A finished run's folder, or a client's site.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model's folder.")],
    client: Annotated[str | None, typer.Option(help="Export this client's personal model.")] = None,
) -> None:
    """Write a trained model, for `predict` or for PyTorch alone."""
    print(f"Model: {secure_fcil.export(source, out, client=client)}")


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `export` wrote.")],
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A folder of images, an image, a table or an .npz file.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Default: standard output.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A table's decimal mark: . or ,")] = None,
) -> None:
    """Label images or the rows of a table with an exported model."""
    predictions = secure_fcil.predict(model, inputs, out, decimal=decimal)
    for note in predictions.notes[:_MOST_NOTES]:
        print(f"Note: {note}", file=sys.stderr)
    if len(predictions.notes) > _MOST_NOTES:
        print(f"Note: and {len(predictions.notes) - _MOST_NOTES:,} more", file=sys.stderr)
    if out is None:
        predictions.write(sys.stdout)
    else:
        print(f"Predictions: {out}")
