"""Unlabelled inputs in batches, through the readers that training uses. Nothing is cached."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from secure_fcil.config import DataConfig
from secure_fcil.data.arrays import from_arrays, npz_batches, resized
from secure_fcil.data.folders import is_image, visible_files
from secure_fcil.data.formats import DELIMITED
from secure_fcil.data.parts import Cells, EncodedImages, counted, reading
from secure_fcil.data.records import BATCH_VALUES
from secure_fcil.errors import DataError
from secure_fcil.files import check_exists
from secure_fcil.serving.card import Preprocessing

_FAR = 100
_EXPECTED = {
    "image": "images. Give a folder of them, one image, an .npz file or a Parquet file with embedded images",
    "table": "a table. Give a .csv, .tsv or .parquet file",
    "vector": "vectors. Give an .npz file",
}
# The readers' messages name keys of a training configuration, which `predict` has none of.
_REWORDED = {
    ", set data.decimal, or put the column in data.categorical or data.ignore": ", or set --decimal",
    "data.decimal": "--decimal",
    "Put it in data.ignore": "Store it as one of those",
}


def open_inputs(
    path: Path, form: Preprocessing, notes: list[str]
) -> tuple[list[str] | None, Iterator[np.ndarray]]:
    """The names of the image files, or None for rows, and batches of inputs as `Records` stores them."""
    with reading(path, "data"):
        check_exists(path)
        folder = path.is_dir()
    suffix = "" if folder else path.suffix.lower()
    if form.kind == "table" and suffix in (*DELIMITED, ".parquet"):
        return None, _table(path, form, notes)
    if form.kind != "table" and suffix == ".npz":
        return None, _arrays(path, form, notes)
    if form.kind == "image" and suffix == ".parquet":
        from secure_fcil.data.parquet import embedded_images

        return None, _pixels(embedded_images(path), form)
    if form.kind == "image" and (folder or is_image((path.name,))):
        root, names = (path, _image_names(path, notes)) if folder else (path.parent, [path.name])
        files = [str(root / name) for name in names]
        return names, _pixels(EncodedImages(lambda: zip(files, files, strict=True), len(files), files), form)
    raise DataError(f"{path} does not suit this model, which takes {_EXPECTED[form.kind]}.")


def _image_names(folder: Path, notes: list[str]) -> list[str]:
    files = list(visible_files(folder))
    if others := [file for file in files if not is_image(file)]:
        example = "/".join(others[0])
        notes.append(f"{folder}: skipped {counted(len(others), 'file')} of other types, such as {example}")
    if len(others) == len(files):
        raise DataError(f"{folder} holds no images in a known format, such as PNG or JPEG. Check the path.")
    return ["/".join(file) for file in files if is_image(file)]


def _pixels(images: EncodedImages, form: Preprocessing) -> Iterator[np.ndarray]:
    from secure_fcil.data.images import decoded_batches

    channels, height, width = form.shape
    if channels not in (1, 3):
        raise DataError(f"The model takes images of {channels} channels, not grey or RGB. Give an .npz file.")
    for batch in decoded_batches(images, (channels, height, width)):
        yield np.frombuffer(batch, np.uint8).reshape(-1, *form.shape)


def _arrays(path: Path, form: Preprocessing, notes: list[str]) -> Iterator[np.ndarray]:
    done = 0
    for stored in npz_batches(path, BATCH_VALUES):
        origin = f"{path} (from index {done:,} on)" if done else str(path)
        part = from_arrays(origin, stored, np.zeros(stored.shape[:1], np.int8))
        x = np.asarray(part.inputs)
        if part.kind == form.kind == "image":
            x = resized(origin, x, (form.shape[1], form.shape[2]), form.shape[0])
        if x.shape[1:] != form.shape:
            raise DataError(
                f"{path} has inputs of shape {stored.shape[1:]}, but the model takes {form.kind}s of shape "
                f"{form.shape}. Make them as the training data was made."
            )
        notes += part.notes
        done += len(x)
        yield x


def _table(path: Path, form: Preprocessing, notes: list[str]) -> Iterator[np.ndarray]:
    from secure_fcil.data.cells import as_text, decimal_mark, is_numeric
    from secure_fcil.data.tables import encode_table

    numeric = [column.name for column in form.columns if column.categories is None]
    try:
        first_pass, second_pass = _cell_batches(path, form)
        # The whole file shows its decimal mark, which a batch alone may not.
        mark = form.decimal or decimal_mark(
            as_text(str(path), name, cells.columns[name])
            for cells in first_pass
            for name in numeric
            if not is_numeric(cells.columns[name])
        )
        config, done = DataConfig(train=str(path)).model_copy(update={"decimal": mark}), 0
        for cells in second_pass:
            origin = f"{path} (from row {done + 1:,} on)" if done else str(path)
            x = encode_table(origin, cells, form.columns, config, notes)
            notes += _far_values(path, done, x, form)
            done += len(x)
            yield x
    except DataError as error:
        message = str(error)
        for old, new in _REWORDED.items():
            message = message.replace(old, new)
        raise DataError(message) from error


def _far_values(path: Path, done: int, x: np.ndarray, form: Preprocessing) -> Iterator[str]:
    """Numbers in another unit read without error, so their size is the only sign of them."""
    for values, column in zip(x.T, form.columns, strict=False):
        scale = form.scaling.get(column.name)
        if scale and (far := np.flatnonzero(np.abs(values - scale.mean) > _FAR * scale.std)).size:
            yield (
                f"{path}: column {column.name!r} has {counted(far.size, 'value')} more than {_FAR} "
                f"deviations from the training mean, first in row {done + far[0] + 1:,}. Check the unit."
            )


def _cell_batches(path: Path, form: Preprocessing) -> tuple[Iterable[Cells], Iterable[Cells]]:
    """Two passes over the model's columns."""
    names, rows = [column.name for column in form.columns], max(1, BATCH_VALUES // form.shape[0])
    if path.suffix.lower() == ".parquet":
        from secure_fcil.data.parquet import column_batches

        return column_batches(path, names, rows), column_batches(path, names, rows)
    from secure_fcil.data.delimited import read_columns

    cells = read_columns(path, names)
    batches = [
        replace(cells, columns={name: cells.columns[name].slice(start, rows) for name in names})
        for start in range(0, len(cells.columns[names[0]]), rows)
    ]
    return batches, batches
