"""From the [tasks] table and a class list to tasks of class ids."""

from collections.abc import Sequence

import numpy as np

from secure_fcil.config import SplitConfig, TasksConfig
from secure_fcil.errors import ConfigError, suggest

Task = tuple[int, ...]


def common_tasks(classes: Sequence[str], tasks: TasksConfig) -> list[Task]:
    """The tasks when all clients meet the same classes at the same time."""
    if tasks.classes is not None:
        return [_named(names, classes) for names in tasks.classes]
    labels = np.arange(len(classes))
    if tasks.count is not None:
        return _near_equal(labels, tasks.count, "the data has")
    sizes = tasks.sizes or []
    if sum(sizes) != len(classes):
        raise ConfigError(
            f"tasks.sizes = {sizes} adds up to {sum(sizes)}, but the data has {len(classes)} classes. "
            "Correct the sizes, or name the classes to use in tasks.classes."
        )
    return [tuple(part.tolist()) for part in np.split(labels, np.cumsum(sizes)[:-1])]


def asynchronous_tasks(
    class_count: int, tasks: TasksConfig, split: SplitConfig, rng: np.random.Generator
) -> list[list[Task]]:
    """Each client's tasks: the shared classes and its own, in an order of its own."""
    if tasks.count is None:
        raise ConfigError(
            'split.scheme = "asynchronous" draws each client\'s classes, so it cannot follow tasks.sizes or '
            "tasks.classes. Give tasks.count, or choose another scheme."
        )
    # With m classes at each client, class_count = gamma m + clients (1 - gamma) m.
    per_client = class_count / (split.gamma + split.clients * (1 - split.gamma))
    shared, rest = np.split(rng.permutation(class_count), [round(split.gamma * per_client)])
    holder = f"with split.clients = {split.clients} and split.gamma = {split.gamma} a client has"
    return [
        _near_equal(rng.permutation(np.concatenate([shared, own])), tasks.count, holder)
        # Smallest share first, so that a refusal names a count that fits every client.
        for own in reversed(np.array_split(rest, split.clients))
    ]


def in_order(defined: list[Task], tasks: TasksConfig) -> list[Task]:
    """The task at each step."""
    if tasks.order is None:
        return defined
    if max(tasks.order) > len(defined):
        raise ConfigError(
            f"tasks.order names task {max(tasks.order)}, which does not exist. "
            f"Use numbers from 1 to {len(defined)}."
        )
    return [defined[number - 1] for number in tasks.order]


def _near_equal(labels: np.ndarray, count: int, holder: str) -> list[Task]:
    if count > len(labels):
        fix = f"Lower it to {len(labels)} or less." if len(labels) else "Use fewer clients or a larger gamma."
        raise ConfigError(f"tasks.count = {count}, but {holder} only {len(labels)} classes. {fix}")
    return [tuple(sorted(part.tolist())) for part in np.array_split(labels, count)]


def _named(names: list[str], classes: Sequence[str]) -> Task:
    for name in names:
        if name not in classes:
            raise ConfigError(f"tasks.classes names {name!r}, which is not a class. {suggest(name, classes)}")
        if names.count(name) > 1:
            raise ConfigError(f"tasks.classes names {name!r} twice in one task. Remove one.")
    return tuple(sorted(classes.index(name) for name in names))
