"""A round without training beside Flower's, in real processes: `python -m benchmarks.transport` (Linux).

In a round every client downloads the model and uploads an update, and the server averages them. Ours goes
through `secure_fcil.run` with encryption off: it has mutual TLS and writes a checkpoint each round. Flower
(`start_server`, FedAvg) has neither. Times are medians of the rounds after the first two.
"""

import argparse
import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.peers.environments import FLOWER, environment, peer_python
from secure_fcil.config import Section
from secure_fcil.config_file import load_config
from secure_fcil.federation.engines import engine
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.launcher import launch
from secure_fcil.methods import averaging
from secure_fcil.methods.interface import Exchange, Method, State, Totals
from secure_fcil.privacy.releases import PrivateData, Sgd
from secure_fcil.progress import Display

HOST = "127.0.0.1"
WARM_UP = 2


class Sizes(Section):
    values: int
    layers: int
    rounds: int


class Untrained(Method[Sizes]):
    """FedAvg's own uploads and aggregate step, with a constant added in place of training."""

    Settings = Sizes

    def initial_state(self) -> State:
        layers = torch.randn(self.settings.values).tensor_split(self.settings.layers)
        return {str(index): layer.clone() for index, layer in enumerate(layers)}

    def plan(self, task: int) -> list[Exchange]:
        shapes = {name: tuple(layer.shape) for name, layer in self.initial_state().items()}
        unused = Sgd(name="nothing", epochs=1, batch_size=1, learning_rate=1)
        return [
            averaging.census(self.context, task),
            *averaging.rounds(task, shapes, unused, self.settings.rounds),
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        if exchange.name == averaging.CENSUS:
            return averaging.count_records(data, local)
        trained = {name: layer + 0.001 for name, layer in state.items() if name.isdecimal()}
        return averaging.weighted_update(exchange, state, trained, local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == averaging.CENSUS:
            return {"records": totals["records"]}
        return averaging.averaged(exchange, state, totals)

    def predictor(self, task: int, state: State) -> nn.Module:
        return nn.Identity()


class Watch(Display):
    """Notes when each exchange ends, and the server process's peak memory."""

    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []
        self.peak_kib = 0

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self.ends.append(time.perf_counter())
        with suppress(psutil.Error, OSError, IndexError):
            for server in (child for child in psutil.Process().children() if "single" in child.cmdline()):
                status = Path(f"/proc/{server.pid}/status").read_text()
                self.peak_kib = int(status.split("VmHWM:")[1].split()[0])


def ours(options: argparse.Namespace) -> tuple[list[float], int]:
    sizes = {name: getattr(options, name) for name in Sizes.model_fields}
    fields = {
        "tasks": {"count": 1},
        "split": {"clients": options.clients, "scheme": "iid"},
        "method": {"name": "benchmarks.transport:Untrained", **sizes},
        "privacy": {"encryption": False},
    }
    data = np.zeros((2 * options.clients, 2), np.float32), np.arange(2 * options.clients) % 2
    experiment, watch = prepare(load_config(fields, train="made up"), train=data, test=data), Watch()
    with tempfile.TemporaryDirectory() as out, engine(in_process=False, blind=False) as parties:
        launch(experiment, Path(out), parties, watch, time.monotonic())
    return watch.ends[1:], watch.peak_kib


def flower(options: argparse.Namespace) -> tuple[list[float], int]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    python = peer_python(FLOWER)
    variables = environment(python) | {"no_proxy": HOST}
    sizes = map(str, (options.values, options.layers, options.clients, options.rounds))
    command = [python, "-m", "benchmarks.peers.flower_rounds"]

    with ExitStack() as stack:

        def start(*arguments: str) -> subprocess.Popen:
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = stack.enter_context(subprocess.Popen([*command, *arguments], env=variables, **streams))
            stack.callback(process.kill)
            return process

        server = start("server", f"{HOST}:{port}", *sizes)
        while server.poll() is None and not psutil.Process(server.pid).net_connections():
            time.sleep(0.1)
        for _ in range(options.clients):
            start("client", f"{HOST}:{port}")
        report = json.loads(server.communicate(timeout=1800)[0].splitlines()[-1])
    return report["ends"], report["peak_kib"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=11_200_000)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    figures = {}
    for name, measure in {"flower": flower, "secure_fcil": ours}.items():
        ends, peak_kib = measure(options)
        seconds = statistics.median(np.diff(ends)[WARM_UP:].tolist())
        figures[name] = {"round_seconds": seconds, "server_mib": peak_kib / 1024}
        print(f"{name:<12} {seconds:.3f} s a round, server peak {peak_kib / 1024:.0f} MiB")
    peer, own = figures.values()
    ratios = {
        "speedup": peer["round_seconds"] / own["round_seconds"],
        "memory_share": own["server_mib"] / peer["server_mib"],
    }
    print(json.dumps({**ratios, **vars(options), **figures}))


if __name__ == "__main__":
    main()
