"""Flower's side of `benchmarks.transport`. It runs in Flower's own environment, without TLS.

Usage: flower_rounds.py server|client ADDRESS VALUES LAYERS CLIENTS ROUNDS
"""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np

MAX_MESSAGE_BYTES = 2**31 - 1


class Client(flwr.client.NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        return [layer + np.float32(0.001) for layer in parameters], 1, {}


def serve(address: str, values: int, layers: int, clients: int, rounds: int) -> None:
    ends = []
    weights = np.array_split(np.random.default_rng(0).standard_normal(values, np.float32), layers)
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        initial_parameters=flwr.common.ndarrays_to_parameters(weights),
    )
    del weights
    # Flower calls this as each round ends.
    strategy.evaluate = lambda *_, **__: ends.append(time.perf_counter())
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=rounds),
        strategy=strategy,
        grpc_max_message_length=MAX_MESSAGE_BYTES,
    )
    # The peak in getrusage would be at least the parent's.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps({"ends": ends, "peak_kib": int(peak)}))


if __name__ == "__main__":
    role, address, *sizes = sys.argv[1:]
    if role == "server":
        serve(address, *map(int, sizes))
    else:
        flwr.client.start_client(
            server_address=address,
            client=Client().to_client(),
            grpc_max_message_length=MAX_MESSAGE_BYTES,
            insecure=True,
        )
