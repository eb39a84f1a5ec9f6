"""A FedAvg job here and in Flower, from command to scored model: `python -m benchmarks.federation`.

Both train the same MLP from the same weights on the same shares of Fashion-MNIST, with the same batch size,
number of steps and fused SGD, one thread to a client. Ours is `secure-fcil run`, with mutual TLS, a
checkpoint each round and the HTML report. Flower has none of those, and runs on `start_server`, on its
simulation runtime and on its deployment runtime. The speed-ups are against its fastest. Linux only.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tomlkit

from benchmarks.peers.environments import APART, FLOWER, environment, peer_python
from secure_fcil.config import DataConfig
from secure_fcil.config_file import load_config
from secure_fcil.data.sources import load_data
from secure_fcil.federation.experiment import prepare

SIZES = {
    "small": {"width": 64, "records": 60_000, "rounds": 5},
    "large": {"width": 3000, "records": 12_000, "rounds": 5},
}
STEPS = {"batch_size": 64, "learning_rate": 0.01, "momentum": 0.9}
RUNTIMES = ["start_server", "simulation", "deployment"]


def write_job(folder: Path, data: str, clients: int, width: int, records: int, rounds: int) -> int:
    """The inputs of both sides. Returns the number of parameters."""
    fashion = load_data(DataConfig(train=data), seed=0)
    for name, part in {"train": fashion.train.subset(slice(records)), "test": fashion.test}.items():
        np.savez(folder / f"{name}.npz", x=part.stored(), y=part.labels)
    config = {
        "data": {"train": "train.npz", "test": "test.npz"},
        "tasks": {"count": 1},
        "split": {"clients": clients, "scheme": "iid"},
        "model": {"backbone": "mlp", "width": width},
        "method": {"name": "fedavg", "rounds": rounds, "epochs": 1, **STEPS},
    }
    (folder / "config.toml").write_text(tomlkit.dumps(config))
    (folder / "job.json").write_text(
        json.dumps({"clients": clients, "width": width, "rounds": rounds, **STEPS})
    )
    experiment = prepare(load_config(folder / "config.toml"))
    for place, (hand,) in enumerate(experiment.hands):
        own = experiment.dataset.train.subset(hand)
        np.savez(folder / f"client-{place}.npz", x=own.stored(), y=own.labels)
    weights = {
        f"backbone.{name}": value.numpy() for name, value in experiment.backbone.module.state_dict().items()
    }
    weights |= {"head.weight": np.zeros((10, width), np.float32), "head.bias": np.zeros(10, np.float32)}
    np.savez(folder / "initial.npz", **weights)
    return sum(value.size for value in weights.values())


def timed(command: list[object], folder: Path, variables: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        done = subprocess.run(
            [*APART, *map(str, command)], env=variables, stdout=log, stderr=log, timeout=1800
        )
    if done.returncode:
        sys.exit((folder / "log").read_text())
    return time.perf_counter() - start


def ours(folder: Path, encryption: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        options = ["--quiet", "--out", out, "--set", f"privacy.encryption={encryption}"]
        seconds = timed(
            [sys.executable, "-m", "secure_fcil", "run", folder / "config.toml", *options], folder
        )
        return seconds, json.loads(Path(out, "result.json").read_text())["last_accuracy"]


def flower(folder: Path, runtime: str) -> tuple[float, float]:
    python, accuracy = peer_python(FLOWER), folder / "accuracy"
    accuracy.unlink(missing_ok=True)
    variables = environment(python) | {"JOB": str(folder), "OMP_NUM_THREADS": "1"}
    seconds = timed([python, "-m", "benchmarks.peers.flower_runtimes", runtime], folder, variables)
    if not accuracy.exists():
        sys.exit((folder / "log").read_text())
    return seconds, float(accuracy.read_text())


def compare(options: argparse.Namespace, size: dict[str, int]) -> dict[str, object]:
    size = size | {key: value for key in size if (value := getattr(options, key))}
    contenders = {"encrypted": (ours, "true"), "plain": (ours, "false")}
    contenders |= {runtime: (flower, runtime) for runtime in options.runtimes}
    found = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        parameters = write_job(Path(folder), options.data, options.clients, **size)
        for _ in range(options.repeats):
            for name, (measure, setting) in contenders.items():
                found[name].append(measure(Path(folder), setting))
                seconds, accuracy = found[name][-1]
                print(f"{parameters:>11,} parameters  {name:<13}{seconds:7.1f} s  {accuracy:.1%}", flush=True)
    seconds = {name: statistics.median(each for each, _ in runs) for name, runs in found.items()}
    best = min(seconds[runtime] for runtime in options.runtimes)
    return size | {
        "parameters": parameters,
        "speedup": best / seconds["encrypted"],
        "speedup_plain": best / seconds["plain"],
        "seconds": seconds,
        "accuracy": {name: statistics.fmean(each for _, each in runs) for name, runs in found.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=1)
    for key in SIZES["small"]:
        parser.add_argument(f"--{key}", type=int, help="in place of the size's own")
    options = parser.parse_args()
    figures = {name: compare(options, SIZES[name]) for name in options.sizes}
    print(
        json.dumps({"speedup": figures[options.sizes[0]]["speedup"], "clients": options.clients, **figures})
    )


if __name__ == "__main__":
    main()
