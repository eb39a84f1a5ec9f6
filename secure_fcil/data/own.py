"""One site's own records, fitted to the schema that its federation has declared."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from secure_fcil.config import Config, DataConfig
from secure_fcil.data.classes import canonical, look_alikes
from secure_fcil.data.declared import declared_schema
from secure_fcil.data.draws import fingerprints, own_places
from secure_fcil.data.parts import Cells, Part
from secure_fcil.data.records import Records
from secure_fcil.data.schema import Schema
from secure_fcil.data.sources import conformed, read_parts
from secure_fcil.data.tasks import common_tasks, in_order
from secure_fcil.errors import DataError, suggest

_NEAR = 0.85


@dataclass(frozen=True)
class OwnData:
    """`tasks` holds each task's positions in `train`, and `skipped` counts records by the reason.

    That and the `notes` may name files, so they stay at the site.
    """

    train: Records
    test: Records
    tasks: list[np.ndarray]
    fingerprints: list[bytes]
    skipped: dict[str, int]
    notes: list[str]

    def digest(self, task: int) -> str:
        """Of the task's records and their positions."""
        positions = self.tasks[task]
        found = hashlib.sha256(np.array([positions, self.train.labels[positions]], "<i8").tobytes())
        for position in positions:
            found.update(self.fingerprints[position])
        return found.hexdigest()


def load_own_data(settings: Config) -> OwnData:
    """The records of the tasks' classes. One that is held out stays so when others are added."""
    config, schema = settings.data, declared_schema(settings.data)
    tasks = in_order(common_tasks(schema.classes, settings.tasks), settings.tasks)
    in_tasks = {label: step for step, task in reversed(list(enumerate(tasks))) for label in task}
    notes: list[str] = []
    skipped: Counter[str] = Counter()
    train_part, test_part = read_parts(config, None, None, notes)

    def usable(part: Part) -> Records:
        label_of = {name: _label(name, part, schema, config) for name in dict.fromkeys(part.names)}
        for name, count in Counter(part.names).items():
            if label_of[name] not in in_tasks:
                why = "is in no task yet" if label_of[name] >= 0 else "is not in data.classes"
                skipped[f"the class {canonical(name)!r} {why}"] += count
        labels = np.array([label_of[name] for name in part.names])
        strays = sorted(set(map(canonical, label_of)) - set(map(canonical, config.skip_classes)))
        if (labels < 0).all() and strays:
            raise DataError(
                f"{part.origin} has none of the federation's classes, but has {strays[0]!r}. Check "
                f"data.train and the names, or fill data.skip_classes. {suggest(strays[0], schema.classes)}"
            )
        inputs = conformed(part, schema, "the federation's data", config, notes)
        used = np.flatnonzero(np.isin(labels, list(in_tasks)))
        # By first task, so that a task that is added moves no earlier record.
        order = np.argsort([in_tasks[label] for label in labels[used].tolist()], kind="stable")
        return Records.of(inputs, labels).subset(used[order])

    train = usable(train_part)
    if isinstance(train_part.inputs, Cells):
        unused = train_part.inputs.columns.keys() - {c.name for c in schema.columns} - set(config.ignore)
        notes += [f"{train_part.origin}: column {name!r} is not used" for name in sorted(unused)]
    if test_part is not None:
        test = usable(test_part)
    else:
        held = own_places(fingerprints(train, schema.classes), "holdout", settings.seed) < config.holdout
        train, test = train.subset(~held), train.subset(held)
    # Without the class, so that a record that is moved to a new class keeps what it has spent.
    digests = fingerprints(train, [""] * len(schema.classes))
    hand = [np.flatnonzero(np.isin(train.labels, task)) for task in tasks]
    return OwnData(train, test, hand, digests, dict(skipped), notes)


def _label(name: str, part: Part, schema: Schema, config: DataConfig) -> int:
    """-1 for a class that the federation does not have."""
    if (name := canonical(name)) in schema.classes:
        return schema.classes.index(name)
    if name not in map(canonical, config.skip_classes) and (near := near_class(name, schema.classes)):
        raise DataError(
            f"{part.origin} has the class {name!r}, which data.classes lacks. Did you mean {near!r}? "
            "Rename it or, if it is another class, put it in data.skip_classes."
        )
    return -1


def near_class(name: str, classes: Collection[str]) -> str | None:
    """The class of which `name` is likely a misspelling. "stage 3" is none of "stage 2"."""
    if twin := next((known for known in classes if look_alikes([known, name])), None):
        return twin
    numbers = re.findall(r"\d+", name)
    folded = {known.casefold(): known for known in classes if re.findall(r"\d+", known) == numbers}
    return next((folded[near] for near in get_close_matches(name.casefold(), folded, 1, _NEAR)), None)
