"""From a TOML file, a dict and `--set` to a checked configuration, with errors that name the key."""

import os
import re
import sys
import tomllib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, suggest

ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config
Overrides = Iterable[str] | Mapping[str, Any]

IN_MEMORY = "(given in Python)"

_NOT_PATHS = ("digits",)
_MAX_PROBLEMS = 10
_NEEDED = {"data": '[data] with train = "digits" or a path', "tasks": "[tasks] with, say, count = 5"}


def load_config(source: ConfigSource, overrides: Overrides = (), *, train: str | None = None) -> Config:
    """Paths in a file are relative to it, and all others to the working directory.

    `train` stands in for `data.train` when the records come from memory.
    """
    if isinstance(source, Config):
        fields = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        fields = _plain(source)
    else:
        fields = _read(Path(source))
        folder = Path(source).resolve().parent
        _anchor_paths(fields, folder)
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # For the user's own modules; last, so that they shadow nothing.
    for key, value in override_pairs(overrides):
        _assign(fields, key, _plain(value))
    _anchor_paths(fields, Path.cwd())
    if train is not None:
        _assign(fields, "data.train", train)
    return validated(Config, fields)


def validated[Model: BaseModel](
    model: type[Model], fields: Mapping[str, Any], within: tuple[str, ...] = ()
) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        # A misspelt key is the likely cause of a missing one, so it comes first.
        errors = sorted(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        problems = [_explain(model, found, within) for found in errors[:_MAX_PROBLEMS]]
        raise ConfigError("\n".join(problems)) from None


def _plain(value: Any) -> Any:
    """A copy with the types that TOML has."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f"The config {path} is not valid TOML: {error}. Text goes in straight quotes, a path with "
            "backslashes in single ones, and numbers take a decimal point."
        ) from error


def is_path(source: object) -> bool:
    return isinstance(source, str) and source not in ("", *_NOT_PATHS) and not source.startswith("hf:")


def _anchor_paths(fields: dict[str, Any], folder: Path) -> None:
    data = fields.get("data")
    for key in ("train", "test") if isinstance(data, dict) else ():
        value = fields["data"].get(key)
        if is_path(value):
            fields["data"][key] = str((folder / os.path.expanduser(value)).resolve())  # noqa: PTH111


def override_pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    return overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise ConfigError(f"--set {text!r} is not key=value. Write, say, --set privacy.epsilon=8.")
    return key, _parse_value(value)


def parse_values(text: str) -> list[Any]:
    """Values between commas: a TOML array's items, or else each one as in `--set`."""
    values = _parse_value(f"[{text}]")
    return values if isinstance(values, list) else [_parse_value(part.strip()) for part in text.split(",")]


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _assign(fields: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        fields = fields.setdefault(section, {})
        if not isinstance(fields, dict):
            raise ConfigError(f"{key} cannot be set, because {section} is a value and not a section.")
    fields[last] = value


def _explain(model: type[BaseModel], error: ErrorDetails, within: tuple[str, ...]) -> str:
    parts = (*within, *error["loc"])
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    value, reason = error["input"], error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_nearest_key(model, error['loc'], within)}"
    if error["type"] == "missing":
        return f"{key} is missing. Add {_NEEDED.get(key, 'it')}."
    if error["type"] == "model_type":
        return f"{key} = {value!r} must be a section: write [{key}], with its keys below."
    if isinstance(value, dict):
        return f"{key}: {reason}." if key else f"{reason}."
    if error["type"] == "bool_type":
        reason = "it must be true or false, in lower case and without quotes"
    elif error["type"] in ("int_type", "float_type") and isinstance(value, str):
        reason += ", without quotes and with a decimal point"
    return f"{key} = {value!r} is wrong: {re.sub('^(Input|String|List)', 'it', reason)}."


def _nearest_key(model: type[BaseModel], place: tuple[int | str, ...], within: tuple[str, ...]) -> str:
    *sections, name = map(str, place)
    # A right key under the wrong heading is as common as a misspelt one.
    for section, field in Config.model_fields.items():
        if section == name:
            return f"It belongs at the top level: {name} = ... above the first heading, or [{name}]."
        if any(name in getattr(kind, "model_fields", ()) for kind in _kinds(field.annotation)):
            return f"Did you mean {section}.{name}?"
    for section in sections:
        if section in model.model_fields:
            kinds = _kinds(model.model_fields[section].annotation)
            model = next(kind for kind in kinds if hasattr(kind, "model_fields"))
    return suggest(name, [*model.model_fields, *(["name"] if within == ("method",) else [])])


def _kinds(annotation: Any) -> tuple[Any, ...]:
    return annotation, *get_args(annotation)
