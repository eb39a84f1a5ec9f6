"""Load training and test records, with one class list and one input shape, from any source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from secure_fcil.config import DataConfig
from secure_fcil.data.arrays import read_memory, resized
from secure_fcil.data.classes import class_list, held_out, labels_in
from secure_fcil.data.declared import declared_columns
from secure_fcil.data.draws import fingerprints, own_places
from secure_fcil.data.formats import open_source
from secure_fcil.data.parts import Cells, EncodedImages, Part, Source, Split, UnlabelledError
from secure_fcil.data.records import Records
from secure_fcil.data.schema import Column, Schema
from secure_fcil.errors import ConfigError, DataError

_TEST_SPLITS: tuple[Split, ...] = ("test", "validation")
_ONLY_FOR = {
    "image_size": "image",
    "channels": "image",
    "categorical": "table",
    "scale": "table",
    "numeric": "table",
    "categories": "table",
    "vector_length": "vector",
}


@dataclass(frozen=True)
class Dataset:
    """`inferred` says what was read off the data and is thereby treated as public.

    `notes` say what was skipped or assumed. They name files, so they are for the owner's screen only.
    """

    schema: Schema
    train: Records
    test: Records
    inferred: tuple[str, ...]
    notes: tuple[str, ...]


def load_data(
    config: DataConfig, *, seed: int, train: object = None, test: object = None, private: bool = False
) -> Dataset:
    """`train` and `test`, each an (x, y) pair or a map-style torch Dataset, replace the config's.

    With `private`, whether a record is held out depends on no other record.
    """
    notes: list[str] = []
    train_part, test_part = read_parts(config, train, test, notes)
    for key, kind in _ONLY_FOR.items():
        if getattr(config, key) and train_part.kind != kind:
            raise ConfigError(
                f"data.{key} is for {kind}s, which {train_part.origin} does not hold. Remove it."
            )
    classes = class_list(train_part, config.classes)
    owner = "the training data" if config.classes is None else "data.classes"
    labels = labels_in(train_part, classes, owner)
    notes += _rare_classes(labels, classes)

    columns: tuple[Column, ...] = ()
    if isinstance(train_part.inputs, Cells):
        from secure_fcil.data.tables import infer_columns

        columns = declared_columns(config) or infer_columns(
            train_part.origin, train_part.inputs, config, notes
        )
    size = (config.image_size, config.image_size) if config.image_size else None
    records = Records.of(_encode(train_part, size, config.channels, columns, config, notes), labels)
    schema = Schema(train_part.kind, tuple(records.array.shape[1:]), classes, columns)
    if config.vector_length not in (None, schema.shape[0]):
        raise DataError(
            f"{train_part.origin} has vectors of {schema.shape[0]} values, but data.vector_length = "
            f"{config.vector_length}. Correct it."
        )
    if test_part is None:
        mask = (
            own_places(fingerprints(records, classes), "holdout", seed) < config.holdout
            if private
            else held_out(labels, config.holdout, seed)
        )
        if not mask.any():
            raise DataError(
                f"{train_part.origin} has too few records of each class, so none can be held out. "
                "Check the labels, or give data.test."
            )
        records, test_records = records.subset(~mask), records.subset(mask)
    else:
        inputs = conformed(test_part, schema, "the training data", config, notes)
        test_records = Records.of(inputs, labels_in(test_part, classes, owner))
    return Dataset(schema, records, test_records, _inferred(schema, config), tuple(notes))


def read_parts(
    config: DataConfig, train: object | None, test: object | None, notes: list[str]
) -> tuple[Part, Part | None]:
    source: Source = {"train": lambda: read_memory("train", train)}
    if train is None:
        source = open_source(config.train, config)
    if "train" not in source:
        raise DataError(
            f"{config.train} has no training split. Give a source that has one, or a single file."
        )
    train_part = source["train"]()
    if config.validate_on_holdout:
        test_part = None
    elif test is not None:
        test_part = read_memory("test", test)
    elif config.test is not None:
        other = open_source(config.test, config)
        test_part = other[next(split for split in (*_TEST_SPLITS, "train") if split in other)]()
    else:
        test_part = _own_test_split(source, notes)
    notes += train_part.notes + (test_part.notes if test_part else ())
    return train_part, test_part


def _own_test_split(source: Source, notes: list[str]) -> Part | None:
    for split in _TEST_SPLITS:
        try:
            if split in source:
                return source[split]()
        except UnlabelledError:
            notes.append(f"the {split} split has no labels, so it is not used")
    return None


def _encode(
    part: Part,
    size: tuple[int, int] | None,
    channels: int | None,
    columns: tuple[Column, ...],
    config: DataConfig,
    notes: list[str],
) -> np.ndarray | Path:
    if isinstance(part.inputs, Cells):
        from secure_fcil.data.tables import encode_table

        return encode_table(part.origin, part.inputs, columns, config, notes)
    if isinstance(part.inputs, EncodedImages):
        from secure_fcil.data.images import decoded

        return decoded(part.inputs, size, channels)
    return resized(part.origin, part.inputs, size, channels) if part.kind == "image" else part.inputs


def conformed(
    part: Part, schema: Schema, owner: str, config: DataConfig, notes: list[str]
) -> np.ndarray | Path:
    """The part's inputs in the form of `schema`, which messages say is that of `owner`."""
    if part.kind != schema.kind:
        raise DataError(
            f"{part.origin} holds {part.kind} data, but {owner} is {schema.kind} data. "
            "Give data of the same kind."
        )
    size, channels = (
        ((schema.shape[1], schema.shape[2]), schema.shape[0]) if part.kind == "image" else (None, None)
    )
    inputs = _encode(part, size, channels, schema.columns, config, notes)
    if (shape := Records.of(inputs, np.empty(0)).array.shape[1:]) != schema.shape:
        raise DataError(
            f"{part.origin} has inputs of shape {shape}, but those of {owner} have shape {schema.shape}. "
            "Make both in the same way."
        )
    return inputs


def _rare_classes(labels: np.ndarray, classes: tuple[str, ...]) -> list[str]:
    rare = [repr(classes[label]) for label in np.flatnonzero(np.bincount(labels, minlength=len(classes)) < 2)]
    more = ", ..." if len(rare) > 5 else ""
    return [f"classes with fewer than two training records: {', '.join(rare[:5])}{more}"] if rare else []


def _inferred(schema: Schema, config: DataConfig) -> tuple[str, ...]:
    facts = {
        "class list": config.classes is None,
        "table columns and categories": schema.kind == "table" and not declared_columns(config),
        "image size": schema.kind == "image" and config.image_size is None,
        "image channels": schema.kind == "image" and config.channels is None,
        "vector length": schema.kind == "vector" and config.vector_length is None,
    }
    return tuple(fact for fact, inferred in facts.items() if inferred)
