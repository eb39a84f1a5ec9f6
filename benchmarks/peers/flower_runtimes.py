"""Runs flower_app.py on one of Flower's runtimes, without TLS: `flower_runtimes.py RUNTIME [CLIENT]`.

It needs a network and a process namespace of its own: it takes fixed ports and leaves its children running.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

HOST, PORT = "127.0.0.1", 8000
ADDRESS = f"{HOST}:{PORT}"
LIMIT = {"grpc_max_message_length": 2**31 - 1}
FOLDER = Path(os.environ["JOB"])
CLIENTS = json.loads((FOLDER / "job.json").read_text())["clients"]

_PROJECT = """
[project]
name = "job"
version = "1.0.0"
description = "A benchmark"
license = "MIT"
dependencies = []
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "flower_app:server"
clientapp = "flower_app:client"
"""


def await_server() -> None:
    for _ in range(6000):
        with socket.socket() as probe:
            if not probe.connect_ex((HOST, PORT)):
                return
        time.sleep(0.02)
    sys.exit("Flower's server did not start.")


def start_server() -> None:
    for client in range(CLIENTS):
        subprocess.Popen([sys.executable, "-m", __spec__.name, "start_client", str(client)])
    import flwr
    import torch

    from benchmarks.peers import flower_app as app

    def evaluate(done: int, parameters: flwr.common.Parameters) -> None:
        if done == app.JOB["rounds"]:
            arrays = map(torch.from_numpy, flwr.common.parameters_to_ndarrays(parameters))
            app.conclude(dict(zip(app.network().state_dict(), arrays, strict=True)))

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        initial_parameters=flwr.common.ndarrays_to_parameters([v.numpy() for v in app.initial().values()]),
    )
    # With an evaluate_fn, Flower would decode the weights in every round.
    strategy.evaluate = evaluate
    config = flwr.server.ServerConfig(num_rounds=app.JOB["rounds"])
    flwr.server.start_server(server_address=ADDRESS, config=config, strategy=strategy, **LIMIT)


def start_client(place: str) -> None:
    import flwr
    import torch

    from benchmarks.peers import flower_app as app

    class Client(flwr.client.NumPyClient):
        def fit(self, arrays: list, config: dict) -> tuple[list, int, dict]:
            weights = dict(zip(app.network().state_dict(), map(torch.from_numpy, arrays), strict=True))
            trained, count = app.train(int(place), weights)
            return [value.numpy() for value in trained.values()], count, {}

    await_server()
    flwr.client.start_client(server_address=ADDRESS, client=Client().to_client(), insecure=True, **LIMIT)


def simulation() -> None:
    from flwr.simulation import run_simulation

    from benchmarks.peers import flower_app as app

    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": len(os.sched_getaffinity(0))}}
    run_simulation(app.server, app.client, CLIENTS, backend_config=backend)


def deployment() -> None:
    project, home = FOLDER / "project", FOLDER / "home"
    for folder in (project, home):
        folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("flower_app.py"), project)
    (project / "pyproject.toml").write_text(_PROJECT)
    link = f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "{ADDRESS}"\ninsecure = true\n'
    (home / "config.toml").write_text(link)
    os.environ["FLWR_HOME"] = str(home)
    subprocess.Popen(["flower-superlink", "--insecure", "--disable-runtime-dependency-installation"])
    await_server()
    for client in range(CLIENTS):
        own = ["--port", str(9100 + client), "--node-config", f"partition-id={client}"]
        subprocess.Popen(["flower-supernode", "--insecure", "--superlink", ADDRESS, *own])
    subprocess.run(["flwr", "run", project, "own", "--stream"], check=True)


if __name__ == "__main__":
    runtimes = (start_server, start_client, simulation, deployment)
    {runtime.__name__: runtime for runtime in runtimes}[sys.argv[1]](*sys.argv[2:])
    os._exit(0)
