"""Federated averaging as sums: a census of the task's records, then weighted updates.

Each client weights its update by its share of the census. Uploads then have the range of an update,
whatever the number of records, and fit 30 bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from secure_fcil.methods.interface import Context, Exchange, State, Totals
from secure_fcil.methods.settings.training import TrainingSettings
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import Count, PrivateData, PrivateSgd, Release, Sgd, Training

CENSUS = "census"
COUNT = Count(share=0.01)

_UPDATE_BOUND = 256.0
_DIVERGED = "Training diverged: lower method.learning_rate, or check the data for extreme values."
SHARE = "share of records"
EXTRA = "also: "
"""Starts the name of a round's upload that is no weight."""


@dataclass(frozen=True)
class Pace:
    """Default learning rates, without and with DP, and the cap on the noise in a step."""

    plain: float
    private: float
    max_step_noise: float


NETWORK_PACE = Pace(0.01, 0.15, 0.002)


def head_pace(context: Context) -> Pace:
    """The fewer the classes, the more sharply the softmax curves, and the shorter a stable step is."""
    return Pace(min(0.1, max(0.003, context.planned_classes / 1000)), 0.2, 0.005)


def training(name: str, settings: TrainingSettings, pace: Pace, context: Context, share: float) -> Training:
    """One round of local training, with DP or without."""
    if not context.private:
        return Sgd(
            name=name,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate or pace.plain,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
        )
    return PrivateSgd(
        name=name,
        share=share,
        steps=settings.dp_steps,
        sample_rate=settings.dp_sample_rate,
        clip_norm=settings.dp_clip_norm,
        learning_rate=settings.dp_learning_rate or pace.private,
        max_step_noise=pace.max_step_noise,
        momentum=settings.dp_momentum,
        weight_decay=settings.weight_decay,
    )


def silent(name: str, task: int, *reads: Release) -> Exchange:
    """An exchange for its effect on the clients' own state. Their step returns `done()`."""
    return Exchange(name, task, {"done": Sum((), 2.0)}, reads)


def done() -> State:
    return {"done": torch.ones(())}


def census(context: Context, task: int) -> Exchange:
    return Exchange(CENSUS, task, {"records": context.record_sum()}, (COUNT,))


def count_records(data: PrivateData, local: State) -> State:
    """The census's upload. The client keeps the count, since under DP asking again would cost again."""
    local["records"] = torch.tensor(data.count(COUNT), dtype=torch.float64)
    return {"records": local["records"]}


def rounds(task: int, shapes: Mapping[str, tuple[int, ...]], release: Training, count: int) -> list[Exchange]:
    uploads = {name: Sum(shape, _UPDATE_BOUND, hint=_DIVERGED) for name, shape in shapes.items()}
    uploads[SHARE] = Sum((), 2.0)
    return [
        Exchange(f"{release.name}, round {number}", task, uploads, (release,), sampled=True)
        for number in range(1, count + 1)
    ]


def own_share(state: State, local: State) -> float:
    return min(1.0, float(local["records"]) / max(float(state["records"]), 1.0))


def weighted_update(exchange: Exchange, state: State, trained: Mapping[str, Tensor], local: State) -> State:
    """A round's upload: how the `trained` weights differ from the state."""
    share = own_share(state, local)
    update = {name: (trained[name].cpu() - state[name]).mul_(share) for name in _weights(exchange)}
    return update | {SHARE: torch.tensor(share, dtype=torch.float64)}


def averaged(exchange: Exchange, state: State, totals: Totals) -> State:
    """The weights after a round. If none of its clients had records, they stay."""
    share = float(totals[SHARE])
    if share == 0:
        return {}
    return {
        name: torch.add(state[name], totals[name].to(state[name].dtype), alpha=1 / share)
        for name in _weights(exchange)
    }


def _weights(exchange: Exchange) -> list[str]:
    return [name for name in exchange.uploads if name != SHARE and not name.startswith(EXTRA)]
