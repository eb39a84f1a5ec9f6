"""`add-task`: new classes in a site's configuration."""

from collections.abc import Sequence
from dataclasses import dataclass

from secure_fcil.config import Config
from secure_fcil.config_file import validated
from secure_fcil.data.classes import canonical, declared_classes, look_alikes
from secure_fcil.data.own import load_own_data
from secure_fcil.deployment.agreement import designed
from secure_fcil.deployment.site import Site, extend
from secure_fcil.errors import ConfigError, DataError


@dataclass(frozen=True)
class AddedTask:
    """`records` counts a client's training records of each new class. The server has None."""

    number: int
    classes: list[str]
    records: dict[str, int] | None


def add_task(site: Site, classes: Sequence[str], *, without_records: bool) -> AddedTask:
    """Add a task of new classes, unless it is the last task already."""
    config, deployment = site.settings()
    names, tasks = sorted(declared_classes(classes)), config.tasks.classes or []
    if not all(names):
        raise ConfigError("A class needs a name.")
    if sorted(map(canonical, tasks[-1])) == names:
        return _added(site, config, names)
    new = _new_classes(names, config)
    with site.editing() as document:
        extend(document["data"], "classes", new)
        extend(document["tasks"], "classes", [names])
        if config.tasks.order:
            extend(document["tasks"], "order", [len(tasks) + 1])
        growth = validated(Config, document.unwrap())
        data = config.data.model_copy(update={"classes": growth.data.classes})
        config = config.model_copy(update={"data": data, "tasks": growth.tasks})
        designed(config, deployment)
        added = _added(site, config, names)
        if added.records is not None and not any(added.records.values()) and not without_records:
            # A running client would begin at once, and a task cannot be done again.
            raise DataError(
                f"{config.data.train} has no record of {' or '.join(map(repr, names))} to train on. Check "
                "the names and put the records there first or, if this site has none, add --without-records."
            )
    return added


def _new_classes(names: list[str], config: Config) -> list[str]:
    known = declared_classes(config.data.classes or names)
    for name in set(names).intersection(canonical(n) for task in config.tasks.classes or () for n in task):
        raise ConfigError(f"The class {name!r} is in an earlier task. Give new classes only.")
    new = [name for name in names if name not in known]
    for index, name in enumerate(new):
        for other in (other for other in (*known, *new[:index]) if look_alikes([other, name])):
            raise ConfigError(
                f"{name!r} is too like the class {other!r}. Spell them alike, or further apart."
            )
    return new


def _added(site: Site, config: Config, names: list[str]) -> AddedTask:
    number = len(config.tasks.order or config.tasks.classes or ())
    if not site.is_client:
        return AddedTask(number, names, None)
    labels, known = load_own_data(config).train.labels, declared_classes(config.data.classes or names)
    return AddedTask(number, names, {name: int((labels == known.index(name)).sum()) for name in names})
