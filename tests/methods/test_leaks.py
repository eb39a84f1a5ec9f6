"""Under DP a method may learn about its records only from what the handle's verbs return.

The real verbs run, callbacks included. Only their results are replaced by fixed values. Whatever then differs
between the uploads of two data sets has gone around the noise.
"""

import sqlite3
from itertools import product

import pytest
import torch

from secure_fcil.federation.program import Program
from secure_fcil.federation.shard import Steward
from secure_fcil.methods.fedavg import FedAvg
from secure_fcil.methods.registry import BUILT_IN, method_class
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.progress import Display
from tests.support import MAIN, blobs, config, experiment


def fixed(tensor):
    return torch.linspace(0.1, 0.3, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


class FixedResults:
    def __init__(self, handle):
        self._handle = handle

    def __getattr__(self, name):
        # A new verb that returns something must be added below.
        assert name in ("client", "dfil", "noise_std"), name
        return getattr(self._handle, name)

    def count(self, release):
        self._handle.count(release)
        return 20.0

    def sum(self, release, factors):
        return fixed(self._handle.sum(release, factors))

    def fit(self, release, model, loss, **options):
        self._handle.fit(release, model, loss, **options)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = fixed(parameter)


def uploads(settings, train, method_type=None):
    """All that a lone client would seal in a run."""
    prepared = experiment(settings, train)
    program, (shard,) = prepared.program, prepared.shards(Display())
    if method_type:
        program = Program(program.config, method_type(program.method.settings, program.context))
    Ledger.create(database := sqlite3.connect(":memory:"))
    steward = Steward(program, "client-1", shard, database)
    state, local, sent = program.initial_state(), {}, []
    for index, exchange in enumerate(program.exchanges):
        with program.computing(index):
            data = FixedResults(steward.handle(index, state))
            values = program.method.client_step(exchange, state, data, local)
            sent.append({name: value.detach().numpy().tobytes() for name, value in values.items()})
        sums = {name: value.detach().double() for name, value in values.items()}
        state = program.next_state(index, state, sums.__getitem__, {0: values})
    return sent


def neighbours():
    """Data sets of different sizes and label sets. The last has nothing in two of the tasks."""
    x, y = blobs(per_class=9, seed=5)
    return [blobs(), (3 * x[y != 1], y[y != 1]), (x[y == 3][:2], y[y == 3][:2])]


def settings_for(method, backbone):
    model = {"backbone": backbone} | ({"width": 8} if backbone == "mlp" else {})
    return config(method, privacy__epsilon=8.0, split__clients=1, data__classes=list(range(6)), model=model)


WITH_DP = [name for name in BUILT_IN if "dp" in method_class(name).protections]


@pytest.mark.parametrize(
    ("method", "backbone"),
    [*product(WITH_DP, ["mlp"]), *product([n for n in WITH_DP if n in MAIN], ["identity"])],
)
def test_uploads_depend_on_the_records_only_through_the_verbs(method, backbone, monkeypatch):
    monkeypatch.setattr("secure_fcil.federation.design.rehearse", lambda program: None)
    first, *others = (uploads(settings_for(method, backbone), train) for train in neighbours())
    assert len(first) >= 3
    assert all(other == first for other in others)


class Leaky(FedAvg):
    """Its loss counts the records that it meets, and the upload is scaled by that count."""

    def client_step(self, exchange, state, data, local):
        met = []
        real_fit = data.fit

        def spying_fit(release, model, loss, **options):
            real_fit(release, model, lambda x, y: (met.extend(y.tolist()), loss(x, y))[1], **options)

        data.fit = spying_fit
        values = super().client_step(exchange, state, data, local)
        return {name: value / (1 + len(met)) for name, value in values.items()}


def test_a_planted_leaky_callback_is_caught():
    settings = settings_for("fedavg", "identity")
    settings = settings.model_copy(
        update={"method": settings.method.model_copy(update={"dp_sample_rate": 1.0})}
    )
    first, second, _ = (uploads(settings, train, Leaky) for train in neighbours())
    assert first != second
