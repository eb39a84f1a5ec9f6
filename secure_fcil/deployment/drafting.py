"""`init`: a configuration drafted from a sample of the data."""

import math
import secrets
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from secure_fcil.config import Config, DataConfig
from secure_fcil.config_file import Overrides, load_config, override_pairs
from secure_fcil.data.sources import Dataset, load_data
from secure_fcil.data.tasks import common_tasks
from secure_fcil.deployment.agreement import designed
from secure_fcil.deployment.site import CONFIG, Site
from secure_fcil.errors import ConfigError, DataError

_SPARE_TASKS = 4
_MANY_CATEGORIES, _FEWEST_ROWS = 10, 5
_COMMENTS = {
    "data": "All of this section is public: every site reads it. `train` is each site's own path.",
    "tasks": "`secure-fcil add-task` adds to these, and to data.classes.",
    "privacy": 'Every site must state epsilon: a number, such as 8.0, or "off". Without DP, a client reads '
    "exact totals, which can give records away.",
    "deployment": "Set confirmed = true once you have checked that [data] may be public.",
}


def draft(site: Site, sample: Path, address: str, settings: dict[str, Any], overrides: Overrides) -> Config:
    """`settings` and `overrides` are keys of the configuration. The latter have the last word."""
    if (site / CONFIG).exists():
        raise ConfigError(f"{site / CONFIG} exists. Edit it, or remove it to start again.")
    deployment = {"id": secrets.token_hex(8), "address": address, "planned_classes": 1, "planned_tasks": 1}
    base = {"data": {"train": str(sample)}, "tasks": {"count": 1}, "deployment": deployment}
    asked = dict(override_pairs(overrides))
    if any(key in asked for key in ("tasks.classes", "tasks.sizes")):
        base["tasks"], settings = {}, {key: value for key, value in settings.items() if key != "tasks.count"}
    config = load_config(base, settings | asked)
    # The sample's own test split is never needed, and without one nothing need be held out.
    dataset = load_data(config.data.model_copy(update={"test": config.data.train}), seed=config.seed)
    classes = dataset.schema.classes
    tasks = [[classes[label] for label in task] for task in common_tasks(classes, config.tasks)]

    fields = config.model_dump(exclude_unset=True)
    own_path = "data" if sample.is_dir() else f"data{sample.suffix.lower()}"
    fields["data"] = {**fields["data"], **_declared(dataset, config.data), "train": own_path}
    for key in ("test", "categorical"):
        fields["data"].pop(key, None)
    fields["tasks"] = config.tasks.model_dump(include={"order"}, exclude_none=True) | {"classes": tasks}
    fields["method"] = config.method.model_dump()
    fields["model"] = {"backbone": config.model.backbone, **fields.get("model", {})}
    fields["privacy"] = {"encryption": config.privacy.encryption, **fields.get("privacy", {})}
    planned = {"planned_classes": len(classes), "planned_tasks": len(tasks) + _SPARE_TASKS}
    planned = {key: asked.get(f"deployment.{key}", value) for key, value in planned.items()}
    fields["deployment"] = {"confirmed": False, **fields["deployment"], **planned}
    drafted = load_config(fields)
    designed(drafted, drafted.deployment)  # type: ignore[arg-type]
    site.write(CONFIG, _document(fields).encode())
    return drafted


def _declared(dataset: Dataset, config: DataConfig) -> dict[str, Any]:
    schema = dataset.schema
    facts: dict[str, Any] = {"classes": list(schema.classes)}
    if schema.kind == "image":
        side = max(4, round(math.sqrt(schema.shape[1] * schema.shape[2])))
        return facts | {"image_size": side, "channels": 1 if schema.shape[0] == 1 else 3}
    if schema.kind == "vector":
        return facts | {"vector_length": schema.shape[0]}
    values = dataset.train.stored()
    scales = {name: _rough_scale(values[:, index]) for index, name in enumerate(schema.numeric_columns)}
    _check_categories(dataset, config)
    return facts | {
        "numeric": list(schema.numeric_columns),
        "categories": {
            column.name: list(column.categories) for column in schema.columns if column.categories
        },
        "scale": scales | config.model_dump()["scale"],
    }


def _check_categories(dataset: Dataset, config: DataConfig) -> None:
    """The draft lists every category, so it must not take a column of names or notes for categories."""
    rows, start = dataset.train.stored().sum(0), 0
    for column in dataset.schema.columns:
        width = len(column.categories) if column.categories else 1
        rare, start = rows[start : start + width].min() < _FEWEST_ROWS, start + width
        if (
            rare
            and width >= _MANY_CATEGORIES
            and column.name not in (*config.categorical, *config.categories)
        ):
            raise DataError(
                f"Column {column.name!r} has {width:,} different values, some in fewer than {_FEWEST_ROWS} "
                "rows, and every site would read them. Put it in data.ignore or, if they may be public, in "
                "data.categorical."
            )


def _rough_scale(column: np.ndarray) -> dict[str, float]:
    """To one digit of the deviation: enough to scale by, and too coarse to hold any one record."""
    filled = column[~np.isnan(column)]
    std = float(f"{filled.std():.0e}") if len(filled) and np.ptp(filled) else 1.0
    return {
        "mean": round(float(filled.mean()), -math.floor(math.log10(std))) if len(filled) else 0.0,
        "std": std,
    }


def _document(fields: dict[str, Any]) -> str:
    parts = [tomlkit.dumps({key: value for key, value in fields.items() if not isinstance(value, dict)})]
    for section in Config.model_fields:
        if isinstance(keys := fields.get(section), dict):
            lines = [f"# {line}" for line in textwrap.wrap(_COMMENTS.get(section, ""), 108)]
            table = tomlkit.table()
            for key, value in keys.items():
                if value is not None or section == "privacy":
                    table[key] = _item("off" if value is None else value)
            parts.append("\n".join([*lines, tomlkit.dumps({section: table})]))
    return "\n".join(filter(None, parts))


def _item(value: Any) -> Any:
    """A table of tables gets a line for each."""
    if not isinstance(value, dict):
        return value
    table = tomlkit.table()
    for key, inner in value.items():
        table[key] = inner
        if isinstance(inner, dict):
            table[key] = tomlkit.inline_table()
            table[key].update(inner)
    return table
