"""One client's records, and the handle that each exchange gets on them."""

from dataclasses import dataclass, replace
from threading import Event

import numpy as np
from torch import Tensor

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.scaling import standardiser
from secure_fcil.methods.interface import State
from secure_fcil.privacy.handle import ExactHandle, Handle, TaskData
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.privacy.noise import NoiseSource
from secure_fcil.privacy.private_handle import PrivateHandle


@dataclass(frozen=True)
class Shard:
    """`tasks` holds the positions of each task's records. Under DP each record has a fingerprint."""

    records: Records
    tasks: list[np.ndarray]
    fingerprints: list[bytes]

    def detached(self) -> "Shard":
        return replace(self, records=self.records.detached())

    def handle(
        self, program: Program, index: int, state: State, ledger: Ledger | None, stopped: Event | None = None
    ) -> Handle:
        exchange, context = program.exchanges[index], program.context
        if program.steps(index) is program.scaling:
            positions = np.arange(len(self.records))
            records = replace(self.records, transform=Tensor.double)
        else:
            positions = self.tasks[exchange.task]
            records = replace(self.records.subset(positions), transform=standardiser(state))
        earlier = np.zeros(len(self.records), dtype=bool)
        for task in self.tasks[: exchange.task]:
            earlier[task] = True
        ids = ledger.identify([self.fingerprints[position] for position in positions]) if ledger else []
        classes = context.curriculum.tasks[exchange.task]
        data = TaskData(records, ~earlier[positions], ids, context.input_shape, classes, stopped)
        if ledger is None:
            return ExactHandle(data, exchange.reads, context.device)
        return PrivateHandle(data, exchange.reads, context.device, ledger, NoiseSource())
