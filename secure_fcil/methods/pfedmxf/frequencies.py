"""Deals the frequencies of a square matrix to tasks and clients, from public facts alone."""

import math
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.methods.interface import Context
from secure_fcil.methods.settings.pfedmxf import PFedMxFSettings

_DEFAULT_SIZE = 4096


class Deal:
    """No two tasks have a frequency in common. Within a task, clients share a set or have one each.

    `size` is the number of frequencies in a set at full capacity, and `per_task` that in all of a task's.
    """

    def __init__(self, settings: PFedMxFSettings, context: Context, width: int) -> None:
        self.width, self._seed = width, context.seed
        self.sets = settings.frequency_sets or ("shared" if context.encrypted else "disjoint")
        capacities, tasks = _capacities(settings, context, self.sets), len(context.curriculum.tasks)

        room = width**2 // context.planned_tasks
        # Rounding a set up adds less than one frequency to it.
        most = int((room - sum(capacity < 1 for capacity in capacities)) / sum(capacities))
        default = max(1, min(_DEFAULT_SIZE, most))
        self.size = default if settings.frequencies is None else settings.frequencies
        self._starts = [0, *accumulate(math.ceil(self.size * capacity) for capacity in capacities)]
        self.per_task = self._starts[-1]
        if self.per_task * tasks > width**2:
            raise ConfigError(
                f"method.frequencies = {self.size} needs {tasks * self.per_task:,} frequencies for {tasks} "
                f"tasks with {self.sets} sets, and a layer of width {width} has {width**2:,}. "
                f"Set it to at most {max(0, most)}, or choose a wider model.backbone."
            )

    @cached_property
    def _order(self) -> Tensor:
        # NumPy never changes this generator's stream, so a stored spectrum keeps its meaning.
        return torch.from_numpy(np.random.RandomState(divmod(self._seed, 2**32)).permutation(self.width**2))

    def of_task(self, task: int) -> Tensor:
        return self._order[task * self.per_task : (task + 1) * self.per_task]

    def of_client(self, client: int) -> slice:
        """The part of each task's frequencies that this client trains."""
        index = client if self.sets == "disjoint" else 0
        return slice(self._starts[index], self._starts[index + 1])


def _capacities(settings: PFedMxFSettings, context: Context, sets: str) -> list[float]:
    """One for each set of a task."""
    if sets == "shared":
        if settings.capacities is not None:
            raise ConfigError(
                "method.capacities sizes each client's own frequencies, but here the clients share theirs. "
                "Remove it, or set privacy.encryption = false and method.frequency_sets = 'disjoint'."
            )
        return [1.0]
    if context.encrypted:
        raise PrivacyError(
            "With method.frequency_sets = 'disjoint' each value of a sum comes from one client, so whoever "
            "decrypts it reads every client's update. Set it to 'shared', or privacy.encryption = false."
        )
    if settings.capacities is not None and len(settings.capacities) != context.clients:
        raise ConfigError(
            f"method.capacities has {len(settings.capacities)} values for {context.clients} clients. "
            "Give one for each client."
        )
    return settings.capacities or [1.0] * context.clients
