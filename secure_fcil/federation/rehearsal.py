"""Under DP, a model or method that does not fit is refused before anything is charged or sent."""

import sqlite3
from contextlib import closing

import numpy as np
import torch

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.shard import Shard, Steward
from secure_fcil.methods.interface import State
from secure_fcil.privacy.ledger import Ledger

# The second task is the first with anything to replay.
_TASKS = 2


def rehearse(program: Program) -> None:
    """Run each kind of exchange as a lone client without records. The verbs do their checks as usual."""
    context, nothing = program.context, np.empty(0, np.int64)
    records = Records.of(np.empty((0, *context.input_shape), np.float32), nothing)
    shard = Shard(records, [nothing] * len(context.curriculum.tasks), [])
    state, done = program.initial_state(), set()
    local: State = {}
    with closing(sqlite3.connect(":memory:")) as database:
        Ledger.create(database)
        steward = Steward(program, program.clients[0], shard, database)
        for index, exchange in enumerate(program.exchanges):
            if (
                exchange.task >= _TASKS
                or (kind := (exchange.task, exchange.reads, *exchange.uploads)) in done
            ):
                continue
            done.add(kind)
            with program.computing(index, "rehearsal"):
                data = steward.handle(index, state)
                uploads = program.method.client_step(exchange, state, data, local)
            sums = {name: value.detach().to("cpu", torch.float64) for name, value in uploads.items()}
            state = program.next_state(index, state, sums.__getitem__)
