"""What size costs: `python -m benchmarks.scaling [PART...]` (Linux).

`tenfold` multiplies one size at a time by ten. `capacity` runs many clients and a very large model.
`encryption` runs the CNN on Fashion-MNIST with encryption and without. All are `secure-fcil run` with
FedAvg on an MLP and made-up vectors unless they say otherwise. Memory is that of all processes together.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import made_up
from benchmarks.measuring import Cost, command, options, table_head, table_row

FASHION = Path(__file__).parents[1] / "examples" / "fashion.toml"
INPUTS = 64
BASE = {"records": 20_000, "classes": 20, "clients": 5, "parameters": 100_000}


def run(config: Path, settings: list[str], *flags: str) -> Cost:
    with tempfile.TemporaryDirectory() as out:
        return command("run", config, "--quiet", "--out", out, *options(settings), *flags, watch_memory=True)


def sized(
    records: int, classes: int, clients: int, parameters: int, *more: str, in_process: bool = False
) -> Cost:
    # Two hidden layers of this width have that many parameters, before the head.
    width = round((parameters + (INPUTS / 2 + 1) ** 2) ** 0.5 - INPUTS / 2 - 1)
    settings = [
        "method.name=fedavg",
        "model.backbone=mlp",
        f"model.width={width}",
        f"split.clients={clients}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = made_up.write(Path(folder), "npz", records, classes, INPUTS)
        return run(config, [*settings, *more], *["--in-process"] * in_process)


def cells(cost: Cost) -> list[str]:
    return [f"{cost.seconds:.1f}", f"{cost.gigabytes:.2f}"]


def tenfold() -> None:
    table_head("Run", "Seconds", "GB")
    table_row(", ".join(f"{value:,} {size}" for size, value in BASE.items()), *cells(sized(**BASE)))
    for size, value in BASE.items():
        table_row(f"{10 * value:,} {size}", *cells(sized(**BASE | {size: 10 * value})))


def capacity() -> None:
    table_head("Run", "Seconds", "GB")
    table_row("100 clients over gRPC", *cells(sized(20_000, 10, 100, 10_000)))
    table_row("1,000 clients in-process", *cells(sized(20_000, 10, 1000, 10_000, in_process=True)))
    once = ["tasks.count=1", "method.rounds=1", "method.epochs=1"]
    table_row("One encrypted round of 100 million values", *cells(sized(400, 2, 3, 100_000_000, *once)))


def encryption() -> None:
    """One epoch a round, where the default of two would halve encryption's share."""
    settings = ["method.name=fedavg", "model.backbone=cnn", "method.rounds=2", "method.epochs=1"]
    plain, encrypted = (
        run(FASHION, [*settings, f"privacy.encryption={on}"]).seconds for on in ("false", "true")
    )
    table_head("Plain, seconds", "Encrypted", "Added")
    table_row(f"{plain:.1f}", f"{encrypted:.1f}", f"{encrypted / plain - 1:.1%}")


def main() -> None:
    parts = {part.__name__: part for part in (tenfold, capacity, encryption)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for name in parser.parse_args().parts or parts:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
