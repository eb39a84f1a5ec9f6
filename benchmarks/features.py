"""Seconds for each feature, by command and from Python: `python -m benchmarks.features`.

The inputs are made up: 10 classes in 2 tasks, as vectors of 64 values or grey images of 16x16, on 3 clients.
Settings are the defaults, so runs are encrypted and over gRPC. A command's time includes Python's start. A
function's does not, since this process has already imported everything. Each call has an empty cache.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import secure_fcil
from benchmarks import made_up
from benchmarks.measuring import command, options, table_head, table_row

READERS = {"npz": ".npz", "csv": "CSV", "parquet": "Parquet", "png": "PNG folders", "idx": "IDX"}
RUNS = {
    "analytic": ("npz", []),
    **{name: ("npz", [f"method.name={name}"]) for name in ("fedavg", "fedprok", "hr", "pfedmxf")},
    "tagfed": ("npz", ["method.name=tagfed", "privacy.dfil=off"]),
    "features of a frozen CNN": ("pixels", ["model.backbone=cnn", "method.random_features=0"]),
    "analytic with DP": ("npz", ["privacy.epsilon=8"]),
    "fedavg with DP": ("npz", ["method.name=fedavg", "model.backbone=mlp", "privacy.epsilon=8"]),
    "hr with DP": ("npz", ["method.name=hr", "privacy.epsilon=8"]),
    "hr with dFIL": ("npz", ["method.name=hr", "privacy.dfil=1"]),
    "tagfed with dFIL": ("npz", ["method.name=tagfed", "privacy.dfil=1"]),
}
ATTACKS = {
    "latents": "hr with dFIL",
    "features": "tagfed with dFIL",
    "prototypes": "fedprok",
    "gradients": "fedavg",
    "membership": "fedavg with DP",
}

Calls = tuple[list[object], Callable[[], object]]
"""A command's arguments, and the same as a function."""


class Bench:
    def __init__(self, folder: Path, records: int) -> None:
        self.folder = folder
        self.config = cache(lambda form: made_up.write(folder / form, form, records))

    def new(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def plan(self, form: str) -> Calls:
        return ["plan", self.config(form)], partial(secure_fcil.plan, self.config(form))

    def run(self, name: str, out: Path | None = None) -> Calls:
        config, settings = self.config(RUNS[name][0]), RUNS[name][1]
        function = partial(secure_fcil.run, config, self.folder / name, overrides=settings)
        return ["run", config, "--quiet", "--out", out or self.new(), *options(settings)], function

    def finished(self, name: str) -> Path:
        if not (self.folder / name).exists():
            self.run(name)[1]()
        return self.folder / name

    def again(self) -> Calls:
        return self.run("hr", self.finished("hr"))

    def attack(self, target: str) -> Calls:
        run = self.finished(ATTACKS[target])
        return ["attack", run, "--target", target, "--quiet"], partial(secure_fcil.attack, run, target)

    def sweep(self) -> Calls:
        config, settings = self.config("npz"), ["method.name=hr"]
        function = partial(secure_fcil.sweep, config, self.new(), dfil=["off", 1], overrides=settings)
        return [
            "sweep",
            config,
            "--dfil",
            "off,1",
            "--quiet",
            "--out",
            self.new(),
            *options(settings),
        ], function

    def report(self) -> Calls:
        return ["report", self.finished("hr")], partial(secure_fcil.report, self.finished("hr"))

    def export(self) -> Calls:
        run = self.finished("analytic")
        return ["export", run, "--out", self.new() / "m"], partial(secure_fcil.export, run, self.new() / "m")

    def predict(self) -> Calls:
        model = secure_fcil.export(self.finished("analytic"), self.new() / "m")
        inputs = self.config("npz").with_name("data.npz")
        function = partial(secure_fcil.predict, model, inputs, self.new() / "p.csv")
        return ["predict", model, inputs, "--out", self.new() / "p.csv"], function


def features() -> Iterator[tuple[str, Callable[[Bench], Calls]]]:
    yield from ((f"`plan`: {name}", partial(Bench.plan, form=form)) for form, name in READERS.items())
    yield from ((f"`run`: {name}", partial(Bench.run, name=name)) for name in RUNS)
    yield "`run` again, once finished", Bench.again
    yield from ((f"`attack`: {target}", partial(Bench.attack, target=target)) for target in ATTACKS)
    yield "`sweep` of two cells", Bench.sweep
    yield from ((f"`{verb.__name__}`", verb) for verb in (Bench.report, Bench.export, Bench.predict))


def seconds(bench: Bench, calls: Calls) -> list[str]:
    arguments, function = calls
    os.environ["SECURE_FCIL_CACHE"] = str(bench.new())
    by_command = command(*arguments).seconds
    os.environ["SECURE_FCIL_CACHE"] = str(bench.new())
    start = time.perf_counter()
    function()
    return [f"{by_command:.1f}", f"{time.perf_counter() - start:.1f}"]


def start_up(config: Path) -> None:
    table_head("Start-up", "Seconds, the least of 5")
    for name, arguments in {
        "`--help`": ["--help"],
        "A misspelt key": ["run", config, "--set", "privacy.epsilom=8"],
        "A misspelt key of a method": ["run", config, "--set", "method.name=hr", "--set", "method.latnt=8"],
        "A missing data file": ["run", config, "--set", "data.train=missing.csv"],
    }.items():
        status = 0 if arguments == ["--help"] else 2
        table_row(name, f"{min(command(*arguments, status=status).seconds for _ in range(5)):.2f}")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[1000, 50_000])
    parser.add_argument("--only", default="", help="a regular expression for the rows")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benches = [Bench(Path(folder, str(records)), records) for records in chosen.records]
        start_up(benches[0].config("npz"))
        secure_fcil.demo(warm_up := Path(folder, "warm-up"), progress=False)
        secure_fcil.report(warm_up)
        table_head(
            "Feature", *(f"{n:,} records: {way}" for n in chosen.records for way in ("command", "Python"))
        )
        for name, calls in features():
            if re.search(chosen.only, name):
                table_row(name, *(each for bench in benches for each in seconds(bench, calls(bench))))


if __name__ == "__main__":
    main()
