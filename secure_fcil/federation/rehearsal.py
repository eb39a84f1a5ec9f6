"""A program run by one client on its own, without a server: to check it before round one, or to audit it."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import numpy as np
import torch

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.shard import Shard, Steward
from secure_fcil.methods.interface import State
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.privacy.releases import PrivateData

# The second task is the first with anything to replay.
_TASKS = 2


def run_alone(
    program: Program,
    client: str,
    shard: Shard,
    exchanges: Iterable[int],
    seed: object,
    watch: Callable[[int, State, PrivateData], PrivateData] = lambda index, state, data: data,
) -> Iterator[tuple[int, State, State]]:
    """Yield each exchange with the state and the client's own state after it. `watch` may wrap its handle."""
    state = program.initial_state()
    local: State = {}
    with closing(sqlite3.connect(":memory:")) as database:
        Ledger.create(database)
        steward = Steward(program, client, shard, database)
        for index in exchanges:
            with program.computing(index, seed):
                data = watch(index, state, steward.handle(index, state))
                uploads = program.steps(index).client_step(program.exchanges[index], state, data, local)
            uploads = {name: value.detach().cpu() for name, value in uploads.items()}
            sums = {name: value.to(torch.float64) for name, value in uploads.items()}
            rows = {} if program.exchanges[index].summed else {data.client: uploads}
            state = program.next_state(index, state, sums.__getitem__, rows)
            yield index, state, local


def rehearse(program: Program) -> None:
    """Run each kind of exchange without records, so that under DP the verbs refuse what does not fit."""
    context, nothing = program.context, np.empty(0, np.int64)
    records = Records.of(np.empty((0, *context.input_shape), np.float32), nothing)
    shard = Shard(records, [nothing] * len(context.curriculum.tasks), [])
    firsts: dict[object, int] = {}
    for index, exchange in enumerate(program.exchanges):
        if exchange.task < _TASKS:
            firsts.setdefault((exchange.task, exchange.reads, *exchange.uploads), index)
    for _ in run_alone(program, program.clients[0], shard, firsts.values(), "rehearsal"):
        pass
