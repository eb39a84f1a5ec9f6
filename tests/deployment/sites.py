"""Deployments on loopback, set up as their users would, with a real process for each party."""

import hashlib
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sqlite3
import sys
import threading
import time
from contextlib import closing

import numpy as np

import secure_fcil
from secure_fcil.cli.logs import start_logging
from secure_fcil.deployment import hosting, joining
from secure_fcil.deployment.agreement import Agreement
from secure_fcil.deployment.models import Models
from secure_fcil.deployment.site import Site
from secure_fcil.federation import server
from secure_fcil.federation.client import Client
from secure_fcil.transport import framing, grpc_link
from tests.support import QUICK, STATES_DFIL, UNENCRYPTED, blobs

HOST = "127.0.0.1"
NAMES = ("ann", "bob", "cat")
PATIENCE = 120

# A party is forked from a process that has imported everything, so it starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["opacus.accountants", "torch._dynamo", __name__])


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.02)
    return found


def hang_in_second(step):
    real = getattr(Client, step)
    index = (lambda work: work.exchange) if step == "_aggregate" else int
    setattr(Client, step, lambda self, *a: (time.sleep(1000 * index(a[0])), real(self, *a))[1])


def _light_fuse(events, within):
    """SIGKILL this process at that many calls and returns in the code that stores and sends."""
    left = [events]

    def count(frame, event, argument):
        code = frame.f_code
        watched = any(part in code.co_filename for part in ("/federation/", "/transport/", "fcil/files"))
        if code.co_name == within if within else watched or "fcil/deployment/" in code.co_filename:
            left[0] -= 1
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    def lighting(site, read=Agreement.of):
        # Calibrating the noise stores nothing, and is slow under a profiler.
        agreement = read(site)
        threading.setprofile(count)
        sys.setprofile(count)
        return agreement

    Agreement.of = lighting


def _party(role, folder, fuse, before):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    start_logging(None)
    joining.RETRY_SECONDS = hosting.WATCH_SECONDS = 0.05
    server.POLL_SECONDS = 0.3
    framing.CLIENT_OPTIONS[:0] = [(f"grpc.{end}_reconnect_backoff_ms", 100) for end in ("initial", "max")]
    push = grpc_link.GrpcLink.push

    def witnessed(link, upload, blocks):
        blocks = list(blocks)
        with (folder / "sent").open("a") as file:
            print(upload.kind, upload.exchange, hashlib.sha256(b"".join(blocks)).hexdigest(), file=file)
        push(link, upload, blocks)

    grpc_link.GrpcLink.push = witnessed
    if before:
        before()
    if fuse:
        _light_fuse(*fuse)
    try:
        getattr(secure_fcil, role)(folder)
    except secure_fcil.SecureFcilError as error:
        print(json.dumps({"event": "error", "reason": str(error)}), file=sys.stderr)
        sys.exit(2)


class Sites:
    """The folders of a server, "hub", and of the clients `names`, and their processes."""

    def __init__(self, root, names):
        self.root, self.names, self.processes = root, names, {}

    def __truediv__(self, name):
        return self.root / name

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in self.processes:
            self.kill(name)
            if error[0]:
                print(name, *(self / name / "log").read_text().splitlines()[-12:], sep="\n")

    def set(self, name, **settings):
        with Site(self / name).editing() as document:
            for key, value in settings.items():
                section, key = key.split("__")
                document.setdefault(section, {})[key] = value

    def start(self, *names, fuse=None, before=None):
        for name in names or ("hub", *self.names):
            role = "server" if name == "hub" else "client"
            self.processes[name] = PROCESSES.Process(target=_party, args=(role, self / name, fuse, before))
            self.processes[name].start()
        return self

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].join()

    def exit_code(self, name):
        self.processes[name].join(PATIENCE)
        return self.processes[name].exitcode

    def finish(self, *names):
        names = names or ("hub", *self.names)
        assert {name: self.exit_code(name) for name in names} == dict.fromkeys(names, 0)
        return self

    def events(self, name, event):
        path = self / name / "log"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        found = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n"))
        return [entry for entry in found if entry["event"] == event]

    def seen(self, name, event, count=1):
        until(lambda: len(self.events(name, event)) >= count, f"{event!r} at {name}")
        return self.events(name, event)[count - 1]

    def standings(self):
        try:
            return {client["name"]: client for client in secure_fcil.status(self / "hub")["clients"]}
        except secure_fcil.SecureFcilError:
            return {}

    def until_state(self, state, *names):
        until(lambda: all(self.standings().get(n, {}).get("state") == state for n in names), state)

    @property
    def run(self):
        return Site(self / "hub").settings()[1].id

    def model(self, name="ann"):
        return Models(Site(self / name), self.run).load()[0]

    def charges(self, name):
        with closing(sqlite3.connect(self / name / "state/client.sqlite")) as ledger:
            return ledger.execute("SELECT count(*) FROM charges").fetchone()[0]


class Federation(Sites):
    """Sites under `root`. Their data has six classes, of which the first four are in two tasks."""

    def __init__(self, root, method="analytic", names=NAMES, **settings):
        super().__init__(root, [])
        self.fingerprints, self.port = {}, free_port()
        x, y = blobs()
        root.mkdir(exist_ok=True)
        np.savez(root / "sample.npz", x=x[y < 4], y=y[y < 4])
        overrides = {f"method.{key}": value for key, value in {"name": method, **QUICK[method]}.items()}
        overrides |= {"privacy.dfil": "off"} if method in STATES_DFIL else {}
        overrides |= {"privacy.encryption": False} if method in UNENCRYPTED else {}
        overrides |= {"deployment.confirmed": True, "deployment.listen": f"{HOST}:{self.port}"}
        overrides |= {key.replace("__", "."): value for key, value in settings.items()}
        self.address = overrides.pop("address", f"{HOST}:{self.port}")
        secure_fcil.init(
            root / "sample.npz", self.address, self / "hub", tasks=2, epsilon="off", overrides=overrides
        )
        self.enrol(*names)

    def enrol(self, *names):
        requests = []
        for name in names:
            path, self.fingerprints[name] = secure_fcil.request(name, self / name)
            requests.append(path)
            x, y = blobs(seed=sum(name.encode()))
            np.savez(self / name / "data.npz", x=x, y=y)
        secure_fcil.provision(requests, self / "hub")
        self.names += names
        for name in self.names:
            if name in names:
                shutil.copy(self / "hub/federation.toml", self / name)
            shutil.copytree(self / "hub/public", self / name / "public", dirs_exist_ok=True)
            secure_fcil.add_client({n: self.fingerprints[n] for n in self.names}, self / name)
        self.rotate()

    def rotate(self):
        made = secure_fcil.keygen(self / self.names[0])
        for name in ("hub", *self.names[1:]):
            Site(self / name).write(f"public/{made.name}", made.read_bytes())
