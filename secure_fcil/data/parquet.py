"""Parquet files: tables, and image data sets as the Hugging Face hub stores them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from secure_fcil.config import DataConfig
from secure_fcil.data.arrays import class_names
from secure_fcil.data.cells import as_text, label_column, labels_of, lacking
from secure_fcil.data.parts import (
    SPLIT_WORDS,
    Cells,
    EncodedImages,
    Part,
    Split,
    UnlabelledError,
    reading,
    split_named,
)
from secure_fcil.errors import ConfigError, DataError, suggest

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})")


def parquet_splits(origin: str, files: Iterable[str], subset: str | None = None) -> dict[Split, list[str]]:
    """Group Parquet files by split, as in data/train-00000-of-00001.parquet or en/train/0000.parquet.

    The folders above the split's name are a subset, which the hub calls a config.
    """
    subsets: dict[str, dict[Split | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(files):
        parts = PurePosixPath(file).parts
        exact = [level for level, part in enumerate(parts) if part.lower() in SPLIT_WORDS]
        mentions = [level for level, part in enumerate(parts) if split_named(part)]
        level = (exact or mentions or [len(parts) - 1])[-1]
        subsets["/".join(parts[:level])][split_named(parts[level])].append(file)
    if subset is None:
        choices = [name for name, splits in subsets.items() if "train" in splits] or list(subsets)
        if len(choices) > 1:
            raise DataError(
                f"{origin} has several subsets: {', '.join(map(repr, choices[:20]))}. "
                f"Name one, as in {origin}/{choices[-1]}."
            )
        subset = choices[0]
    elif subset not in subsets:
        raise DataError(f"{origin} has no subset {subset!r}. {suggest(subset, subsets)}")
    named = {split: names for split, names in subsets[subset].items() if split}
    return named or {"train": subsets[subset][None]}


def read_parquet(origin: str, files: Sequence[Path], config: DataConfig) -> Part:
    if (shard := _SHARD.search(files[0].name)) and origin != str(files[0]) and len(files) < int(shard[1]):
        raise DataError(f"{origin} has {len(files)} of its {int(shard[1])} files. Fetch the missing ones.")
    schema = _schema(files[0])
    with _reading(files[0]):
        classes = _declared_classes(schema)
    pictures = [
        field.name for field in schema if _holds_images(field.type) and field.name not in config.ignore
    ]
    if len(pictures) > 1:
        raise ConfigError(f"{origin} has the image columns {pictures}. Put all but one in data.ignore.")
    implied = list(classes) or (["label"] if pictures and "label" in schema.names else [])
    label = label_column(origin, config.label or (implied[0] if len(implied) == 1 else None), schema.names)
    kept = [label] if pictures else [name for name in schema.names if not _PANDAS_INDEX.fullmatch(name)]
    table = _read_columns(origin, files, kept)
    names = _labels(origin, table, label, classes.get(label))
    if pictures:
        items = partial(_images, files, pictures[0])
        return Part(origin, EncodedImages(items, len(names), list(map(str, files)), pictures[0]), names)
    return Part(origin, Cells({name: table[name] for name in kept if name != label}), names)


def column_batches(path: Path, names: Sequence[str], rows: int) -> Iterator[Cells]:
    """These columns of a table that needs no label, `rows` rows at a time."""
    if not set(names) <= set(found := _schema(path).names):
        raise lacking(str(path), names, found)
    with _reading(path), pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
        for batch in parquet.iter_batches(batch_size=rows, columns=list(names)):
            yield Cells({name: pa.chunked_array([batch[name]]) for name in names})


def embedded_images(path: Path) -> EncodedImages:
    """The images of a file that needs no label."""
    pictures = [field.name for field in _schema(path) if _holds_images(field.type)]
    if len(pictures) != 1:
        raise DataError(f"{path} has {len(pictures)} columns of embedded images. Give a file with one.")
    count = pq.read_metadata(path).num_rows
    return EncodedImages(partial(_images, [path], pictures[0]), count, [str(path)], pictures[0])


def _schema(path: Path) -> pa.Schema:
    with _reading(path):
        schema = pq.read_schema(path)
    if len(set(schema.names)) < len(schema.names):
        raise DataError(f"{path} has two columns of the same name. Rename one.")
    return schema


def _reading(origin: str | Path) -> AbstractContextManager[None]:
    return reading(origin, "Parquet", pa.ArrowException, ValueError)


def _declared_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column, which the datasets library keeps in the file's metadata."""
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _read_columns(origin: str, files: Sequence[Path], columns: list[str]) -> pa.Table:
    tables = []
    for file in files:
        with _reading(file), pq.ParquetFile(file) as parquet:
            tables.append(parquet.read(columns))
        if missing := set(columns) - set(tables[-1].column_names):
            raise DataError(f"{file} lacks the column {min(missing)!r}. Give all files the same columns.")
    with _reading(origin):
        return pa.concat_tables(tables, promote_options="permissive")


def _labels(origin: str, table: pa.Table, label: str, classes: list[str] | None) -> list[str]:
    column = table[label]
    # The hub withholds a split's labels by setting them all to -1.
    if classes and column.unique().to_pylist() in ([-1], [None]):
        raise UnlabelledError(f"{origin} has no labels. Choose a split that has them.")
    names = labels_of(origin, label, as_text(origin, label, column))
    return class_names(origin, column.to_numpy(), np.array(classes)) if classes else names


def _images(files: Sequence[Path], column: str) -> Iterator[tuple[str, bytes]]:
    for file in files:
        with _reading(file), pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
            batches = parquet.iter_batches(batch_size=64, columns=[column])
            for row, cell in enumerate((cell for batch in batches for cell in batch[column].to_pylist()), 1):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                # A cell may hold a path in place of bytes. Data never chooses which files are opened.
                if content is None:
                    raise DataError(f"Row {row} of {file} holds no image. Embed the images in the file.")
                yield f"Row {row} of {file}", content
