"""One client's records, and the handle that each exchange gets on them."""

import sqlite3
from dataclasses import dataclass, replace
from threading import Event

import numpy as np
from torch import Tensor

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.scaling import standardiser
from secure_fcil.methods.interface import Exchange, State
from secure_fcil.privacy.exact_handle import ExactHandle
from secure_fcil.privacy.fisher_ledger import FisherLedger
from secure_fcil.privacy.handle import Handle, TaskData
from secure_fcil.privacy.ledger import Ledger, identify
from secure_fcil.privacy.noise import NoiseSource
from secure_fcil.privacy.private_handle import PrivateHandle


@dataclass(frozen=True)
class Shard:
    """`tasks` holds the positions of each task's records. Under DP or dFIL each record has a fingerprint."""

    records: Records
    tasks: list[np.ndarray]
    fingerprints: list[bytes]

    def positions(self, exchange: Exchange) -> np.ndarray:
        own = self.tasks[exchange.tasks_read]
        return np.unique(np.concatenate(own)) if exchange.cumulative else own[0]

    def detached(self) -> Shard:
        return replace(self, records=self.records.detached())


class Steward:
    """Holds one client's records and ledgers, and gives each exchange a handle on them."""

    def __init__(
        self,
        program: Program,
        client: str,
        shard: Shard,
        database: sqlite3.Connection,
        stopped: Event | None = None,
    ) -> None:
        self._program, self._shard, self._stopped = program, shard, stopped
        self._place = program.clients.index(client)
        self._ids = identify(database, shard.fingerprints)
        self._ledger = Ledger(database, program.budget) if program.budget else None
        fisher_budget = program.fisher_budget(client)
        self._fisher = FisherLedger(database, fisher_budget) if fisher_budget else None
        self.adds_noise = bool(self._ledger or self._fisher)

    def handle(self, index: int, state: State) -> Handle:
        program, shard = self._program, self._shard
        exchange, context = program.exchanges[index], program.context
        if program.steps(index) is program.scaling:
            positions = np.arange(len(shard.records))
            records = replace(shard.records, transform=Tensor.double)
        else:
            positions = shard.positions(exchange)
            records = replace(shard.records.subset(positions), transform=standardiser(state))
        earlier = np.zeros(len(shard.records), dtype=bool)
        for task in shard.tasks[: exchange.task]:
            earlier[task] = True
        ids = [self._ids[position] for position in positions] if self.adds_noise else []
        classes = tuple(sorted(set().union(*context.curriculum.tasks[exchange.tasks_read])))
        data = TaskData(
            records, ~earlier[positions], ids, context.input_shape, classes, self._place, self._stopped
        )
        if self._ledger is None:
            return ExactHandle(data, exchange.reads, context.device, self._fisher)
        return PrivateHandle(data, exchange.reads, context.device, self._ledger, NoiseSource())


def spent(program: Program, client: str, database: sqlite3.Connection) -> tuple[float | None, float | None]:
    """A client's epsilon and dFIL, each None if it is off."""
    budget, fisher_budget = program.budget, program.fisher_budget(client)
    return (
        Ledger(database, budget).epsilon() if budget else None,
        FisherLedger(database, fisher_budget).spent() if fisher_budget else None,
    )
