"""SIGKILL at random points, and links cut in the middle of uploads. FAULT_KILLS=100 runs the long version."""

import os
import random
import signal
import socket
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, suppress

import pytest

from secure_fcil.transport.v1.federation_pb2 import KIND_CONTRIBUTE
from tests.deployment.sites import HOST, NAMES, PATIENCE, Federation
from tests.support import assert_same

KILLS = int(os.environ.get("FAULT_KILLS", "8"))
SETTINGS = {"deployment__silence": 5.0, "deployment__quorum": "all", "method__rounds": 2}


class Cutter:
    """Relays connections, and cuts each after a random number of bytes from the client."""

    def __init__(self, seed):
        self._listener, self._random = socket.create_server((HOST, 0)), random.Random(seed)
        self.address, self.cuts = f"{HOST}:{self._listener.getsockname()[1]}", 0

    def relay_to(self, port):
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._relay, args=[near, port], daemon=True).start()

    def _relay(self, near, port):
        with near, suppress(OSError), socket.create_connection((HOST, port)) as far:
            threading.Thread(target=self._pump, args=[far, near, 2**40], daemon=True).start()
            # An upload has about 66,000 bytes, and all else that a client sends is small.
            self._pump(near, far, self._random.randrange(10_000, 600_000))

    def _pump(self, source, sink, allowed):
        with suppress(OSError):
            while allowed and (data := source.recv(min(allowed, 2**16))):
                sink.sendall(data)
                allowed -= len(data)
        self.cuts += not allowed
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def check_ledger(federation, name):
    """Each of FedAvg's uploads is one charge. A retry is free only if it is the same bytes."""
    path = federation / name / "sent"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    sent = {(exchange, digest) for kind, exchange, digest in lines if int(kind) == KIND_CONTRIBUTE}
    with closing(sqlite3.connect(federation / name / "state/client.sqlite")) as ledger:
        assert len(sent) <= ledger.execute("SELECT count(*) FROM charges").fetchone()[0] <= len(sent) + 1
    assert len(sent) == len(dict(sent))


def survive(federation, chance, private):
    """Start each party again whenever it dies, most often with a new fuse, and count the deaths."""
    kills, roles, running = Counter(), {}, {"hub", *NAMES}

    def start(name):
        roles[name] = "server" if name == "hub" else chance.choice(["client", "decrypting client"])
        fuses = {
            "server": (chance.randrange(9000), None),
            "client": (chance.randrange(5000), None),
            "decrypting client": (chance.randrange(24), "_aggregate"),
        }
        federation.start(name, fuse=fuses[roles[name]] if kills.total() < 8 else None)

    for name in sorted(running):
        start(name)
    deadline = time.monotonic() + PATIENCE
    while running:
        assert time.monotonic() < deadline, f"{running} did not finish."
        time.sleep(0.01)
        for name in sorted(running):
            if (code := federation.processes[name].exitcode) is None:
                continue
            assert code in (0, -signal.SIGKILL)
            if private and name != "hub":
                check_ledger(federation, name)
            if code:
                kills[roles[name]] += 1
                start(name)
            else:
                running.remove(name)
    return kills


@pytest.mark.parametrize("private", [False, True], ids=["exact", "dp"])
def test_every_run_finishes_as_if_unbroken(private, tmp_path):
    method = "fedavg" if private else "hr"
    settings = SETTINGS | ({"privacy__epsilon": 8.0, "method__dp_sample_rate": 1.0} if private else {})
    if not private:
        with Federation(tmp_path / "unbroken", method, **settings) as unbroken:
            expected = unbroken.start().finish().model()
    kills, cuts, runs = Counter(), 0, 0
    while kills.total() < KILLS or len(kills) < 3 or not cuts:
        runs += 1
        with (
            closing(Cutter(runs)) as cutter,
            Federation(tmp_path / str(runs), method, address=cutter.address, **settings) as federation,
        ):
            cutter.relay_to(federation.port)
            kills += survive(federation, random.Random(runs), private)
            cuts += cutter.cuts
            for name in NAMES:
                assert_same(federation.model(name), federation.model() if private else expected)
            assert {event["contributors"] for event in federation.events("hub", "exchange done")} == {3}
    print(f"{runs} runs finished, after {cuts} cut links and these kills: {dict(kills)}")
