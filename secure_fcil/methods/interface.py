"""What a method is: settings, a plan of exchanges for each task, a client step and an aggregate step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from secure_fcil.config import Section
from secure_fcil.data.scenario import Curriculum
from secure_fcil.data.schema import Schema
from secure_fcil.models.backbones import Backbone
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import PrivateData, Release
from secure_fcil.privacy.rows import Rows

State = dict[str, Tensor]
"""Named CPU tensors. Steps treat the global state that they are given as read-only."""

# More than the noise in a count at the smallest epsilon and delta that a config accepts.
_NOISE_HEADROOM = 2**20
_REFUSALS = {
    "encryption": "the server must run its aggregate step",
    "dp": "it releases values for single records",
    "dfil": "it makes no encodings of single records",
}


def entries(state: State, prefix: str) -> State:
    """Those whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Exchange:
    """One trip from the clients to the total and back.

    `uploads` is all that leaves a client, and `reads` all that its step may ask of the private data.
    The uploads are all of one kind. A `sampled` exchange involves only `federation.clients_per_round`
    clients. A `cumulative` one reads the records of the earlier tasks too.
    """

    name: str
    task: int
    uploads: Mapping[str, Sum | Rows]
    reads: tuple[Release, ...] = ()
    sampled: bool = False
    cumulative: bool = False

    @property
    def summed(self) -> bool:
        return all(isinstance(upload, Sum) for upload in self.uploads.values())

    @property
    def sends_rows(self) -> bool:
        return any(type(upload) is Rows for upload in self.uploads.values())

    @property
    def tasks_read(self) -> slice:
        return slice(0 if self.cumulative else self.task, self.task + 1)

    def reaches(self, life: tuple[int, ...], *, once: bool) -> bool:
        """Whether it reads a record that is in these tasks."""
        if once:
            return self.task == life[0]
        return self.task >= life[0] if self.cumulative else self.task in life


@dataclass(frozen=True)
class Totals:
    """An exchange's float64 totals, and the deviation of the DP noise in each value of each statistic.

    An exchange of `Rows` or `Each` has no totals. `rows` then holds each contributor's uploads, by its place.
    """

    read: Callable[[str], Tensor]
    contributors: int
    noise_std: Mapping[str, float]
    rows: Mapping[int, State]

    def __getitem__(self, name: str) -> Tensor:
        """Decoded on each call, so that a large model's totals are never all in memory as floats."""
        return self.read(name)


@dataclass(frozen=True)
class Context:
    """The public facts of a federation.

    `backbone` is what is left after `Method.divide`, and `input_shape` is what it takes.

    A deployment gains classes, tasks and clients over time. So `clients` is the most that there can be, and a
    size or default that must not change then follows from `planned_classes` and `planned_tasks`.
    """

    schema: Schema
    curriculum: Curriculum
    backbone: Backbone
    input_shape: tuple[int, ...]
    clients: int
    planned_classes: int
    planned_tasks: int
    encrypted: bool
    private: bool
    max_records: int
    seed: int
    device: torch.device

    def record_sum(self, *shape: int, places: int = 18) -> Sum:
        """An upload to which each record adds at most 1 in each value, kept to `places` binary places."""
        bound = 1.001 * (self.max_records + (_NOISE_HEADROOM if self.private else 0))
        return Sum(shape, bound, math.ceil(math.log2(bound)) + places, "Raise federation.max_records.")

    def arrived(self, task: int) -> list[int]:
        """The classes seen up to and including `task`, in order of arrival: the rows of a growing head."""
        return list(dict.fromkeys(label for step in self.curriculum.tasks[: task + 1] for label in step))

    def rows(self, task: int) -> list[int]:
        """Where the classes of `task` are in `arrived(task)`."""
        row_of = {label: row for row, label in enumerate(self.arrived(task))}
        return [row_of[label] for label in self.curriculum.tasks[task]]

    def positions(self, classes: list[int] | tuple[int, ...]) -> Tensor:
        """A table from a label to its position in `classes`, on the device."""
        table = torch.full((len(self.schema.classes),), -1)
        table[list(classes)] = torch.arange(len(classes))
        return table.to(self.device)


class Method[SettingsT: Section](ABC):
    """A federated class-incremental method. The object holds no state: all of it is in the two dicts.

    Steps may draw on torch's global generator, which is seeded for each step from the experiment seed.
    """

    Settings: ClassVar[type[Section]] = Section
    summary: ClassVar[str] = ""
    protections: ClassVar[frozenset[str]] = frozenset({"encryption", "dp"})
    refusals: ClassVar[Mapping[str, str]] = {}
    """Why a protection is not among them, as a clause that follows "because"."""
    trains_backbone: ClassVar[bool] = True
    aggregator_only: frozenset[str] = frozenset()
    """State that only the aggregate step reads, and that is therefore not broadcast."""

    def __init__(self, settings: SettingsT, context: Context) -> None:
        self.settings = settings
        self.context = context

    @classmethod
    def divide(
        cls, settings: Section, backbone: Backbone, schema: Schema
    ) -> tuple[Backbone, Backbone] | None:
        """A frozen first part of the backbone, which is run once and cached, and the rest. Or None."""
        if not backbone.frozen or backbone.name == "identity":
            return None
        return backbone, Backbone(torch.nn.Flatten(), backbone.features, True, backbone.name)

    @classmethod
    def refusal(cls, protection: str) -> str:
        return cls.refusals.get(protection, _REFUSALS[protection])

    def initial_state(self) -> State:
        return {}

    @abstractmethod
    def plan(self, task: int) -> list[Exchange]:
        """The task's exchanges, from public facts alone."""

    @abstractmethod
    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        """Return the declared uploads. `local` is this client's own state: change it in place to keep it."""

    @abstractmethod
    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        """Return the entries of the state that change."""

    def predictor(self, task: int, state: State) -> torch.nn.Module | None:
        """The global model after `task`: inputs to one score per class of `context.arrived(task)`."""
        return None

    def personal_predictor(
        self, task: int, state: State, local: State, client: int
    ) -> torch.nn.Module | None:
        """One client's own model, of the same form. A method defines this, `predictor` or both."""
        return None

    def codec(self, task: int, state: State) -> tuple[torch.nn.Module, torch.nn.Module | None] | None:
        """For `attack`: a module built as the encoder that `task` gives to `rows`, and its decoder, if any.

        `state` is the one after the task. The encoder's weights are then set to those of each release.
        """
        return None

    @property
    def personalised(self) -> bool:
        return type(self).personal_predictor is not Method.personal_predictor
