"""The upper reference: after each task, FedAvg from the initial weights on the records of all tasks so far.

With one client it is centralised training.
"""

from dataclasses import replace

from secure_fcil.methods.averaged import Averaged
from secure_fcil.methods.classifier import grown_head
from secure_fcil.methods.interface import Exchange, State
from secure_fcil.methods.settings.training import TrainingSettings


class Joint(Averaged[TrainingSettings]):
    Settings = TrainingSettings
    summary = "Trains anew on all records so far. The upper reference, not a continual method."
    max_gradient_norm = None

    def plan(self, task: int) -> list[Exchange]:
        return [replace(exchange, cumulative=True) for exchange in super().plan(task)]

    def begin(self, task: int, state: State) -> State:
        return self.initial | grown_head(self.context, task, self.initial)
