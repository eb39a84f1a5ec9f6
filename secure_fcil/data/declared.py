"""The schema as a configuration declares it, without a look at any record."""

from collections import Counter

from secure_fcil.config import DataConfig
from secure_fcil.data.classes import canonical, declared_classes
from secure_fcil.data.schema import Column, Schema
from secure_fcil.errors import ConfigError, suggest


def declared_columns(config: DataConfig) -> tuple[Column, ...]:
    """In the order in which they would be inferred, so that the order in the file is moot."""
    names = Counter([*config.numeric, *config.categories, config.label])
    for name in (name for name, count in names.items() if count > 1):
        raise ConfigError(f"The column {name!r} is declared twice, or is the label. Declare it once.")
    for key, within in {"scale": "numeric", "open_categories": "categories"}.items():
        known = getattr(config, within)
        if len(names) > 1 and (strays := sorted(set(getattr(config, key)) - set(known))):
            raise ConfigError(
                f"data.{key} names {strays[0]!r}, which data.{within} lacks. {suggest(strays[0], known)}"
            )
    return (
        *map(Column, sorted(config.numeric)),
        *(
            Column(name, tuple(sorted(set(map(canonical, found)))))
            for name, found in sorted(config.categories.items())
        ),
    )


def declared_schema(config: DataConfig) -> Schema:
    columns, side = declared_columns(config), config.image_size
    kinds = sum(map(bool, (columns, side and config.channels, config.vector_length)))
    if config.classes is None or kinds != 1:
        raise ConfigError(
            "A deployment declares data.classes and one of: data.image_size with data.channels, data.numeric "
            "and data.categories, or data.vector_length. `secure-fcil init` drafts them."
        )
    classes = declared_classes(config.classes)
    if side and config.channels:
        return Schema("image", (config.channels, side, side), classes)
    if config.vector_length:
        return Schema("vector", (config.vector_length,), classes)
    width = sum(len(column.categories) if column.categories else 1 for column in columns)
    return Schema("table", (width,), classes, columns)
