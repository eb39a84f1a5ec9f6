"""Which classes each client meets at each step, and which records it holds.

The quantity and Dirichlet skews follow pFedMxF; the asynchronous orders follow FedProK's supplement.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secure_fcil.config import SplitConfig, TasksConfig
from secure_fcil.data.draws import even_places
from secure_fcil.data.tasks import Task, asynchronous_tasks, common_tasks, in_order
from secure_fcil.errors import ConfigError

# Streams of the seed, kept apart so that who holds a class never depends on the records.
_PLAN, _RECORDS = 1, 2

# For each class in play: its holders, and the steps at which each of them meets it.
Visits = dict[int, dict[int, list[int]]]


@dataclass(frozen=True)
class Curriculum:
    """The public plan of a run. It follows from the config, the seed and the class list, never from records.

    `tasks` has, for each step, the sorted class ids in play at any client. `lifetimes` has each distinct
    set of steps in which one record can take part.
    """

    tasks: tuple[tuple[int, ...], ...]
    lifetimes: tuple[tuple[int, ...], ...]

    def seen(self, step: int) -> tuple[int, ...]:
        """The sorted class ids of steps 0 to `step`."""
        return tuple(sorted({label for task in self.tasks[: step + 1] for label in task}))


def build_curriculum(classes: Sequence[str], tasks: TasksConfig, split: SplitConfig, seed: int) -> Curriculum:
    schedules = _schedules(classes, tasks, split, seed)
    steps = tuple(tuple(sorted(set().union(*step))) for step in zip(*schedules, strict=True))
    if tasks.returning == "new":
        lifetimes: set[tuple[int, ...]] = {(step,) for step in range(len(steps))}
    else:
        lifetimes = {tuple(met) for holders in _visits(schedules).values() for met in holders.values()}
    return Curriculum(steps, tuple(sorted(lifetimes)))


def deal(
    labels: np.ndarray,
    classes: Sequence[str],
    tasks: TasksConfig,
    split: SplitConfig,
    seed: int,
    places: np.ndarray | None = None,
) -> list[list[np.ndarray]]:
    """Sorted positions in `labels`, by client and then by step. A record has one client for life.

    Each class is cut by its records' `places` in [0, 1). By default those are evenly spaced.
    """
    schedules = _schedules(classes, tasks, split, seed)
    hands = [[[np.empty(0, dtype=np.int64)] for _ in schedule] for schedule in schedules]
    skewed = split.scheme in ("dirichlet", "asynchronous")
    for label, holders in _visits(schedules).items():
        rng = np.random.default_rng([seed, _RECORDS, label])
        shares = rng.dirichlet(np.full(len(holders), split.beta)) if skewed else np.ones(len(holders))
        parts = [
            (client, steps, share * len(steps) / len(met))
            for (client, met), share in zip(holders.items(), shares / shares.sum(), strict=True)
            for steps in ([[step] for step in met] if tasks.returning == "new" else [met])
        ]
        records = np.flatnonzero(labels == label)
        own = even_places(len(records), rng) if places is None else places[records]
        chosen = np.searchsorted(np.cumsum([share for _, _, share in parts])[:-1], own, side="right")
        for part, (client, steps, _) in enumerate(parts):
            for step in steps:
                hands[client][step].append(records[chosen == part])
    return [[np.sort(np.concatenate(parts)) for parts in hand] for hand in hands]


def _schedules(classes: Sequence[str], tasks: TasksConfig, split: SplitConfig, seed: int) -> list[list[Task]]:
    """The classes that each client holds at each step."""
    rng = np.random.default_rng([seed, _PLAN])
    if split.scheme == "asynchronous":
        return [in_order(own, tasks) for own in asynchronous_tasks(len(classes), tasks, split, rng)]
    steps = in_order(common_tasks(classes, tasks), tasks)
    if split.scheme != "quantity":
        return [steps] * split.clients
    return [
        [tuple(label for label in task if label in held) for task in steps]
        for held in _quantity_holdings(steps, split, rng)
    ]


def _visits(schedules: list[list[Task]]) -> Visits:
    visits: Visits = defaultdict(lambda: defaultdict(list))
    for client, schedule in enumerate(schedules):
        for step, task in enumerate(schedule):
            for label in task:
                visits[label][client].append(step)
    return visits


def _quantity_holdings(steps: list[Task], split: SplitConfig, rng: np.random.Generator) -> list[set[int]]:
    """Each client's classes: `alpha` of every task. A class that comes back keeps its first holders."""
    largest = max(map(len, steps))
    fewest = -(-largest // split.clients)
    if not fewest <= split.alpha <= largest:
        reason = (
            "is more than any task has" if split.alpha > largest else "leaves some classes with no client"
        )
        raise ConfigError(
            f"split.alpha = {split.alpha} {reason}: there are {split.clients} clients and the largest task "
            f"has {largest} classes. Set split.alpha between {fewest} and {largest}."
        )
    holdings: list[set[int]] = [set() for _ in range(split.clients)]
    for task in steps:
        fresh = sorted(set(task).difference(*holdings))
        clients = [holdings[client] for client in rng.permutation(split.clients)]
        for label in rng.permutation(fresh).tolist():
            min(clients, key=lambda held: len(held.intersection(task))).add(label)
        for held in clients:
            room = max(0, split.alpha - len(held.intersection(task)))
            held.update([label for label in rng.permutation(fresh).tolist() if label not in held][:room])
    return holdings
