"""Accuracy and forgetting, from counts for each class. docs/results-format.md defines each figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Score:
    """Test records after one step, by class id: those predicted rightly, and all that were counted."""

    correct: np.ndarray
    correct_task_aware: np.ndarray
    total: np.ndarray

    def __add__(self, other: Score) -> Score:
        """The score of two batches, or two clients, together."""
        return Score(
            self.correct + other.correct,
            self.correct_task_aware + other.correct_task_aware,
            self.total + other.total,
        )


class Accuracy(BaseModel):
    """Each list has an entry for each step. None marks a figure with no test records behind it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    last_accuracy: Fraction | None
    average_accuracy: Fraction | None
    forgetting: Annotated[float, Field(ge=-1, le=1)] | None
    task_aware_accuracy: Fraction | None
    continual_utility: Fraction | None
    accuracy_curve: list[Fraction | None]
    accuracy_matrix: list[list[Fraction | None]]
    stability_curve: list[Fraction | None]
    plasticity_curve: list[Fraction | None]


def score(logits: np.ndarray, labels: np.ndarray, tasks: Sequence[Sequence[int]], step: int) -> Score:
    """Score `logits` [records, all classes] on the records of the classes in `tasks[: step + 1]`."""
    seen = _classes(tasks[: step + 1])
    counted = np.isin(labels, seen)
    logits, labels = logits[counted], labels[counted]

    def count(some: np.ndarray) -> np.ndarray:
        return np.bincount(some.astype(np.int64), minlength=logits.shape[1])

    correct_task_aware = count(labels[:0])
    waiting = np.ones(len(labels), dtype=bool)
    for task in tasks[: step + 1]:
        own = waiting & np.isin(labels, task)
        correct_task_aware += count(_recognised(logits[own], labels[own], _classes([task])))
        waiting &= ~own
    return Score(count(_recognised(logits, labels, seen)), correct_task_aware, count(labels))


def summarise(scores: Sequence[Score], tasks: Sequence[Sequence[int]]) -> Accuracy:
    """`scores[t]` was taken after step t. There may be fewer scores than tasks, but at least one."""
    if not 1 <= len(scores) <= len(tasks):
        raise ValueError(f"{len(scores)} scores do not fit {len(tasks)} tasks")
    curve, matrix, stability, plasticity = [], [], [], []
    for step, counts in enumerate(scores):
        current = _classes([tasks[step]])
        seen = _classes(tasks[: step + 1])
        curve.append(_accuracy(counts, seen))
        matrix.append([_accuracy(counts, _classes([task])) for task in tasks[: step + 1]])
        # A class that comes back is being trained again, so it says nothing about stability.
        stability.append(_accuracy(counts, np.setdiff1d(seen, current)))
        plasticity.append(_accuracy(counts, current))
    return Accuracy(
        last_accuracy=curve[-1],
        average_accuracy=mean(curve),
        forgetting=_forgetting(matrix),
        task_aware_accuracy=_share(scores[-1].correct_task_aware[seen], scores[-1].total[seen]),
        continual_utility=continual_utility(stability, plasticity),
        accuracy_curve=curve,
        accuracy_matrix=matrix,
        stability_curve=stability,
        plasticity_curve=plasticity,
    )


def split_forgetting(
    scores: Sequence[Sequence[Score]], tasks: Sequence[Sequence[int]], held: Sequence[Sequence[int]]
) -> tuple[float | None, float | None]:
    """Local and global forgetting: on the classes that a client has held, and on those that it never has.

    `scores` and `held` have an entry for each client, and the results are means over the clients.
    """

    def among(own: Sequence[Score], classes: Sequence[int], inside: bool) -> float | None:
        kept = [np.array(task)[np.isin(task, classes) == inside] for task in tasks]
        return _forgetting(
            [[_accuracy(counts, task) for task in kept[: step + 1]] for step, counts in enumerate(own)]
        )

    local, elsewhere = (
        mean(among(*client, inside) for client in zip(scores, held, strict=True)) for inside in (True, False)
    )
    return local, elsewhere


def own_accuracy(counts: Score, shares: np.ndarray) -> float | None:
    """Accuracy on test records whose classes are weighted by `shares`, as in one client's own data."""
    known = counts.total > 0
    weights = shares[known]
    return (
        float(weights @ (counts.correct[known] / counts.total[known]) / weights.sum())
        if weights.any()
        else None
    )


def continual_utility(
    stability: Sequence[float | None], plasticity: Sequence[float | None], stability_weight: float = 0.5
) -> float | None:
    """Equation 1 of the FedProK supplement, whose lambda is `stability_weight`, averaged over steps."""
    return mean(
        stability_weight * old + (1 - stability_weight) * new
        for old, new in zip(stability, plasticity, strict=True)
        if old is not None and new is not None
    )


def _classes(tasks: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array(sorted({label for task in tasks for label in task}), dtype=np.int64)


def _recognised(logits: np.ndarray, labels: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The labels of the records whose largest logit among `candidates` is their own."""
    if len(labels) == 0:
        return labels
    logits = logits[:, candidates]
    # argmax takes NaN for the largest value, which would give a diverged model some right answers.
    return labels[(candidates[logits.argmax(axis=1)] == labels) & ~np.isnan(logits).any(axis=1)]


def _forgetting(matrix: list[list[float | None]]) -> float | None:
    drops = []
    for task, final in enumerate(matrix[-1][:-1]):
        earlier = [value for row in matrix[task:-1] if (value := row[task]) is not None]
        if earlier and final is not None:
            drops.append(max(earlier) - final)
    return mean(drops)


def _accuracy(counts: Score, classes: np.ndarray) -> float | None:
    return _share(counts.correct[classes], counts.total[classes])


def _share(correct: np.ndarray, total: np.ndarray) -> float | None:
    return float(correct.sum() / total.sum()) if total.any() else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
