"""A whole federation in one thread, with every upload and state kept."""

import sqlite3
from dataclasses import dataclass

import torch

from secure_fcil.federation.shard import Steward
from secure_fcil.methods.averaged import Step
from secure_fcil.methods.interface import Exchange
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.progress import Display
from tests.support import config, experiment

MLP = {"backbone": "mlp", "width": 16}


@dataclass
class Trip:
    exchange: Exchange
    before: dict
    uploads: list
    after: dict
    locals: list


class Trace:
    def __init__(self, method, train=None, module=None, **keys):
        self.experiment = experiment(config(method, **keys), train, train, model=module)
        self.program = program = self.experiment.program
        self.method, self.shards, self.trips = program.method, self.experiment.shards(Display()), []
        self._stewards, state = [], program.initial_state()
        for name, shard in zip(program.clients, self.shards, strict=True):
            Ledger.create(database := sqlite3.connect(":memory:"))
            self._stewards.append(Steward(program, name, shard, database))
        own = [{} for _ in program.clients]
        for index, exchange in enumerate(program.exchanges):
            own, sent = [dict(local) for local in own], []
            for name, steward, local in zip(program.clients, self._stewards, own, strict=True):
                with program.computing(index, name):
                    sent.append(self.method.client_step(exchange, state, steward.handle(index, state), local))
            sums = {
                name: sum(each[name].double() for each in sent)
                for name in exchange.uploads
                if exchange.summed
            }
            after = program.next_state(index, state, sums.__getitem__, dict(enumerate(sent)))
            self.trips.append(Trip(exchange, state, sent, state := after, own))

    @property
    def final(self):
        return self.trips[-1].after

    def end(self, task):
        return [trip for trip in self.trips if trip.exchange.task == task][-1]

    def rounds(self, task):
        return [trip for trip in self.trips if trip.exchange.task == task and trip.exchange.sampled]

    def step(self, trip, client=0, data=None, **changes):
        """A client's step of that trip again, with changes to the state."""
        index = self.program.exchanges.index(trip.exchange)
        data = data or self._stewards[client].handle(index, trip.before)
        local = dict(self.trips[index - 1].locals[client])
        return Step(self.program.context, trip.exchange, trip.before | changes, data, local)

    def upload(self, trip, client=0, **changes):
        with self.program.computing("again"):
            return self.method.upload(self.step(trip, client, **changes))

    def fitted(self, trip, client=0):
        """What that step gives to `fit`."""
        step = self.step(trip, client)
        step.data.fit = (found := Fit())
        self.method.upload(step)
        return found

    def records(self, task, client=0):
        return self.shards[client].records.subset(self.shards[client].tasks[task]).read()


class Fit:
    def __call__(self, release, model, loss, *, count, penalty=None, encode=None, after_step=None):
        self.model, self.loss, self.penalty, self.encode = model, loss, penalty, encode

    def gradients(self, value):
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        return dict(
            zip(
                weights,
                torch.autograd.grad(value, list(weights.values()), materialize_grads=True),
                strict=True,
            )
        )


def flat(state, names):
    return torch.cat([state[name].flatten() for name in names])
