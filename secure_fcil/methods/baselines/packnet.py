"""PackNet (Mallya and Lazebnik, 2018): each task trains the free weights, and keeps the largest of them.

The aggregate step prunes, so all clients have the same masks and a frozen weight never moves.
"""

from dataclasses import replace

import torch
from torch import nn

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Averaged, Step, with_body
from secure_fcil.methods.classifier import Classifier, holding, largest
from secure_fcil.methods.interface import Context, Exchange, State, Totals, entries
from secure_fcil.methods.per_task import PerTask, first_rows
from secure_fcil.methods.settings.baselines import PackNetSettings

OWNER = "owner."
"""For each value of a packed weight: its task, counted from 1, or 0 while it is free."""
_PRUNED = ", then pruning"


class PackNet(Averaged[PackNetSettings]):
    Settings = PackNetSettings
    summary = "Prunes after each task and freezes what is left. Made for a known task id."

    def __init__(self, settings: PackNetSettings, context: Context) -> None:
        super().__init__(settings, with_body(context, settings.hidden))

    def initial_state(self) -> State:
        packed = (
            name for name, value in self.initial.items() if value.ndim > 1 and not name.startswith("head")
        )
        return self.initial | {
            OWNER + name: torch.zeros_like(self.initial[name], dtype=torch.int16) for name in packed
        }

    def rounds(self, task: int) -> list[Exchange]:
        count = self.settings.rounds
        rounds = averaging.rounds(
            task, self.shapes(task), self.training, count + self.settings.retraining_rounds
        )
        rounds[count - 1] = replace(rounds[count - 1], name=rounds[count - 1].name + _PRUNED)
        return rounds

    def train(self, model: Classifier, step: Step) -> None:
        free = {name: torch.tensor(step.task == 0) for name in self.initial}
        own = torch.zeros(len(model.head.bias), dtype=torch.bool)
        own[self.context.rows(step.task)] = True
        free |= {"head.weight": own[:, None], "head.bias": own}
        owner = step.task + 1 if int(step.state.get("pruned", 0)) > step.task else 0
        free |= {name: owners == owner for name, owners in entries(step.state, OWNER).items()}
        step.fit(model, lambda x, y: step.masked_cross_entropy(model(x), y), after_step=holding(model, free))

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        changes = super().combine(exchange, state, totals)
        if not exchange.name.endswith(_PRUNED):
            return changes
        pruning = self.settings.pruning if exchange.task else self.settings.first_pruning
        for name, owners in entries(state, OWNER).items():
            weight = changes.get(name, state[name])
            owners = owners.masked_fill(largest(weight, owners == 0, 1 - pruning), exchange.task + 1)
            changes[OWNER + name], changes[name] = owners, weight * (owners > 0)
        return changes | {"pruned": torch.tensor(exchange.task + 1)}

    def predictor(self, task: int, state: State) -> nn.Module:
        def masked(step: int) -> nn.Module:
            own = {name: state[name] * (owners <= step + 1) for name, owners in entries(state, OWNER).items()}
            return self.network(step, first_rows(self.context, step, state | own))

        return PerTask(self.context, task, masked)
