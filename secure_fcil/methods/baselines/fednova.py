"""FedNova (Wang et al., 2020): updates are divided by their effective number of steps before the average.

Uploads: each round, share * update / steps and share * steps, which are both plain sums.
"""

from dataclasses import replace

import torch

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Averaged, Step
from secure_fcil.methods.classifier import trainable
from secure_fcil.methods.interface import Exchange, State, Totals
from secure_fcil.methods.settings.training import TrainingSettings
from secure_fcil.privacy.fixed_point import Sum

STEPS = averaging.EXTRA + "effective steps"
# An update is hundreds of times smaller once it is divided.
_BITS = 40


class FedNova(Averaged[TrainingSettings]):
    Settings = TrainingSettings
    summary = "FedAvg that evens out the clients' numbers of steps. It forgets."
    max_gradient_norm = None

    def rounds(self, task: int) -> list[Exchange]:
        rounds = super().rounds(task)
        uploads = {
            name: replace(each, bits=_BITS)
            for name, each in rounds[0].uploads.items()
            if isinstance(each, Sum)
        }
        return [replace(each, uploads=uploads | {STEPS: Sum((), 2.0**40, 70)}) for each in rounds]

    def upload(self, step: Step) -> State:
        model, velocity, steps = self.network(step.task, step.state), 0.0, 0.0

        def count() -> None:
            nonlocal velocity, steps
            velocity = self.training.momentum * velocity + 1
            steps += velocity

        step.fit(model, lambda x, y: step.cross_entropy(model(x), y), after_step=count)
        update = averaging.weighted_update(step.exchange, step.state, model.state_dict(), step.local)
        # Running statistics take no steps, and are averaged as they are.
        divided = {name: update[name] / max(steps, 1) for name in trainable(model)}
        return update | divided | {STEPS: update[averaging.SHARE] * steps}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        steps = totals[STEPS] / totals[averaging.SHARE].clamp(min=torch.finfo(torch.float32).tiny)
        stepped = trainable(self.network(exchange.task, state))
        scaled = replace(totals, read=lambda name: totals[name] * (steps if name in stepped else 1))
        return averaging.averaged(exchange, state, scaled)
