"""For methods with a model for each task: one score for each class, with no task id."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from secure_fcil.methods.interface import Context, State


class PerTask(nn.Module):
    """A class's logit is that of the last task that had it. So the task-aware score uses its model."""

    order: Tensor

    def __init__(self, context: Context, task: int, model_of: Callable[[int], nn.Module]) -> None:
        super().__init__()
        owners = {row: step for step in range(task + 1) for row in context.rows(step)}
        steps = sorted(set(owners.values()))
        self.models = nn.ModuleList(map(model_of, steps))
        starts = np.cumsum([0, *(len(context.arrived(step)) for step in steps)]).tolist()
        order = [starts[steps.index(owners[row])] + row for row in sorted(owners)]
        self.register_buffer("order", torch.tensor(order, device=context.device))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([model(x) for model in self.models], dim=1).index_select(1, self.order)


def first_rows(context: Context, task: int, weights: State) -> State:
    """With the head cut back to the classes that had arrived by `task`."""
    rows = len(context.arrived(task))
    return {name: value[:rows] if name.startswith("head") else value for name, value in weights.items()}
