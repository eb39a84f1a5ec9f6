"""Writes the tables of docs/results: `python -m benchmarks.results` (Linux).

Every method runs with its defaults through `secure-fcil run`, encrypted unless it refuses that, without DP
and, where it supports it, with. A run that has finished in `--out` is not repeated.
"""

import argparse
import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import secure_fcil
from benchmarks.accuracy import EXAMPLES, spread
from benchmarks.measuring import command, options
from secure_fcil.federation.client_store import open_store
from secure_fcil.reporting.formats import size

DOCS = Path(__file__).parents[1] / "docs" / "results"
EPSILON = 8
GENERATED = "<!-- Written by `python -m benchmarks.results`. -->"
PROTECTIONS = {"encryption": "Encryption", "dp": "DP", "dfil": "dFIL"}
FIGURES = ("last_accuracy", "average_accuracy", "forgetting", "task_aware_accuracy")
TITLES = {
    "fashion": "Fashion-MNIST",
    "cifar100-features": "CIFAR-100 features",
    "pfedmxf-cifar20": "20 classes of CIFAR-100, with DINOv2",
}
_TRANSFORMERS = ("l2p", "pilora", "inflora")
_BESIDE_THEM = ("fedavg", "pfedmxf")
_ON_PIXELS = ("analytic", "pfedmxf")
_SEND_ROWS = ("tagfed", "glfc", "lga")


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])


def protections_page() -> str:
    methods = secure_fcil.list_methods()
    marks = [
        [f"`{m['name']}`", *("no" if p in m["refused"] else "yes" for p in PROTECTIONS)] for m in methods
    ]
    refused: dict[tuple[str, str], list[str]] = {}
    for method in methods:
        for protection, reason in method["refused"].items():
            refused.setdefault((PROTECTIONS[protection], reason), []).append(f"`{method['name']}`")
    reasons = [
        [protection, ", ".join(names), reason] for (protection, reason), names in sorted(refused.items())
    ]
    tables = table(["Method", *PROTECTIONS.values()], marks), table(["Refused", "For", "Because"], reasons)
    return "\n\n".join([GENERATED, "# Protections by method", *tables]) + "\n"


def runs_of(protocol: str, *, private: bool) -> Iterator[tuple[str, list[str]]]:
    for method in secure_fcil.list_methods():
        name, tokens = method["name"], protocol == "pfedmxf-cifar20"
        applies = name in (*_TRANSFORMERS, *_BESIDE_THEM) if tokens else name not in _TRANSFORMERS
        if applies and not (private and "dp" in method["refused"]):
            settings = [f"method.name={name}", *[f"privacy.epsilon={EPSILON}"] * private]
            settings += ["model.backbone=mlp"] * (protocol == "fashion" and name not in _ON_PIXELS)
            settings += ["privacy.encryption=false"] * ("encryption" in method["refused"])
            yield name, settings + ["privacy.dfil=off"] * (name in _SEND_ROWS)


def stored_bytes(folder: Path) -> int:
    """The most that one client keeps between exchanges."""
    run, sizes = json.loads((folder / "run.json").read_text())["run"], []
    for path in folder.glob("clients/*.sqlite"):
        with open_store(path, run) as store:
            sizes.append(sum(map(len, store.local_before(2**31)[1:])))
    return max(sizes)


def measured(protocol: str, settings: list[str], folder: Path) -> dict[str, Any]:
    if not (path := folder / "cost.json").exists():
        # A run that was resumed would report only a part of its time.
        shutil.rmtree(folder, ignore_errors=True)
        config = EXAMPLES / f"{protocol}.toml"
        cost = command("run", config, "--quiet", "--out", folder, *options(settings), watch_memory=True)
        path.write_text(json.dumps({"gigabytes": cost.gigabytes, "stored": stored_bytes(folder)}))
    return json.loads((folder / "result.json").read_text()) | json.loads(path.read_text())


def section(protocol: str, seeds: list[int], out: Path, *, private: bool) -> str:
    rows = []
    for name, settings in runs_of(protocol, private=private):
        folder = out / protocol / (name + "-dp" * private)
        runs = [measured(protocol, [*settings, f"seed={seed}"], folder / str(seed)) for seed in seeds]
        first, seconds = runs[0], statistics.median(run["seconds"] for run in runs)
        accuracies = [spread([run[figure] for run in runs]) for figure in FIGURES]
        costs = [size(first[key]) for key in ("bytes_up", "bytes_down", "stored")]
        rows.append([f"`{name}`", *accuracies, *costs, f"{first['gigabytes']:.1f} GB", f"{seconds:.0f}"])
        print(protocol, "with DP" * private, *rows[-1], flush=True)
    head = ["Method", "Last", "Average", "Forgetting", "Task-aware", "Up", "Down", "Stored", "RAM", "Seconds"]
    return f"## {f'ε = {EPSILON}' if private else 'Without DP'}\n\n{table(head, rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocols", nargs="*", choices=TITLES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42])
    parser.add_argument("--out", type=Path, default=Path("runs", "results"))
    parser.add_argument("--protections-only", action="store_true")
    chosen = parser.parse_args()
    (DOCS / "protections.md").write_text(protections_page(), encoding="utf-8")
    for protocol in () if chosen.protections_only else chosen.protocols or TITLES:
        sections = [section(protocol, chosen.seeds, chosen.out, private=on) for on in (False, True)]
        about = f"Seeds: {', '.join(map(str, chosen.seeds))}. [The protocol and the columns](README.md)."
        page = "\n\n".join([GENERATED, f"# {TITLES[protocol]}", about, *sections]) + "\n"
        (DOCS / f"{protocol}.md").write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
