"""The class list, labels that are keyed by name, and the held-out share of each class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

from secure_fcil.data.parts import Part
from secure_fcil.errors import ConfigError, DataError, suggest


def declared_classes(declared: Sequence[str]) -> tuple[str, ...]:
    repeated = [name for name, count in Counter(map(canonical, declared)).items() if count > 1]
    if repeated or not declared:
        problem = f"names {repeated[0]!r} twice" if repeated else "is empty"
        raise ConfigError(f"data.classes {problem}. List each class once.")
    return tuple(map(canonical, declared))


def class_list(train: Part, declared: Sequence[str] | None) -> tuple[str, ...]:
    """The declared classes, or else those of the training data in sorted order."""
    if declared is not None:
        return declared_classes(declared)
    classes = sorted({canonical(name) for name in set(train.names)})
    if not classes[0]:
        raise DataError(f"{train.origin} has a record with an empty label. Label or remove it.")
    if len(classes) == 1:
        raise DataError(
            f"{train.origin} has only one class, {classes[0]!r}. Check data.label or, for images, give the "
            "folder that holds the class folders."
        )
    if twins := look_alikes(classes):
        raise DataError(
            f"{train.origin} has both {twins[0]!r} and {twins[1]!r} as classes. "
            "Spell them alike or, if they differ, list all classes in data.classes."
        )
    if all(re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", name) for name in classes):
        classes.sort(key=Decimal)
    return tuple(classes)


def look_alikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, width, spacing or a final "." or ".0". "a" and "A" may differ."""
    first: dict[str, str] = {}
    for name in names:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())
        key = re.sub(r"^([+-]?[0-9]+)[.,]0+$", r"\1", key) if len(name) > 1 else name
        if first.setdefault(key, name) != name:
            return first[key], name
    return None


def labels_in(part: Part, classes: Sequence[str], owner: str) -> np.ndarray:
    """Each record's position in `classes`, the list that messages call `owner`."""
    positions = {name: position for position, name in enumerate(classes)}
    labels = {}
    for name in dict.fromkeys(part.names):
        if canonical(name) not in positions:
            raise DataError(
                f"{part.origin} has the class {name!r}, which {owner} lacks. {suggest(name, classes)}"
            )
        labels[name] = positions[canonical(name)]
    return np.array([labels[name] for name in part.names], dtype=np.int64)


def held_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of each class. A class of two or more records has some on either side."""
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled = labels[order]
    mask = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        members = order[shuffled == label]
        mask[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return mask


def canonical(name: str) -> str:
    """A class or category as it is compared. macOS stores accents as characters of their own."""
    return unicodedata.normalize("NFC", name.strip())
