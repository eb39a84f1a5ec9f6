"""The accuracy tables of docs/results/seeds.md: `python -m benchmarks.accuracy PROTOCOL`.

Each row is a config of examples/ with a few keys set, run encrypted over gRPC once for each seed. A run that
has finished in `--out` is not repeated.
"""

import argparse
import re
import statistics
from pathlib import Path

import secure_fcil
from secure_fcil.reporting.formats import size

EXAMPLES = Path(__file__).parents[1] / "examples"
ROWS = {
    "cifar100-features": [
        "",
        "method.random_features=4096",
        "method.name=fedprok",
        "method.name=fedavg",
        "privacy.epsilon=1",
        "privacy.epsilon=8",
        "method.name=fedprok privacy.epsilon=8",
        "method.name=fedavg privacy.epsilon=8",
    ],
    "fashion": [
        "",
        "method.name=fedprok",
        "method.name=fedprok model.backbone=mlp",
        "method.name=fedavg model.backbone=mlp",
        "privacy.epsilon=1",
        "privacy.epsilon=8",
        "method.name=fedprok privacy.epsilon=1",
    ],
}
FIGURES = ("last_accuracy", "average_accuracy", "forgetting", "task_aware_accuracy")


def spread(fractions: list[float]) -> str:
    mean = f"{100 * statistics.fmean(fractions):.1f}"
    return f"{mean} ± {100 * statistics.stdev(fractions):.1f}" if len(fractions) > 1 else mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=sorted(path.stem for path in EXAMPLES.glob("*.toml")))
    parser.add_argument("rows", nargs="*", help='each like "method.name=fedprok privacy.epsilon=8"')
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 1999, 2024])
    parser.add_argument("--out", type=Path, default=Path("runs", "accuracy"))
    options = parser.parse_args()
    print("| Method | Set | Last | Average | Forgetting | Task-aware | Up | Seconds |\n" + "|---" * 8 + "|")
    for row in options.rows or ROWS.get(options.protocol, [""]):
        folder = options.out / options.protocol / (re.sub(r"[^\w.=-]+", "_", row) or "default")
        config, keys = EXAMPLES / f"{options.protocol}.toml", row.split()
        results = [
            secure_fcil.run(config, folder / str(seed), overrides=[*keys, f"seed={seed}"])
            for seed in options.seeds
        ]
        cells = [
            results[0].method,
            " ".join(f"`{key}`" for key in keys if not key.startswith("method.name")),
            *(spread([getattr(result, figure) or 0.0 for result in results]) for figure in FIGURES),
            size(results[0].bytes_up),
            f"{max(result.seconds for result in results):.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
