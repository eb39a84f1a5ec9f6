"""A small table with awkward class names, from which the model in format-1/ was trained."""

import numpy as np

CLASSES = ("$x^$", "../a", "<script>", "=1+1")
SETTINGS = {
    "tasks": {"count": 2},
    "split": {"clients": 2},
    "method": {"name": "analytic", "random_features": 16},
    "privacy": {"encryption": False},
}


def table(count, seed):
    """A header and rows. Times in seconds are too large and too close together for float32."""
    random = np.random.default_rng(seed)
    rows = [["time", "dose", "ward", "outcome"]]
    for row in range(count):
        label = row % 4
        time = 1_700_000_000 + 8 * (label % 2) + random.integers(10)
        dose = "" if row % 7 == 6 else f"{label // 2 + random.normal(0, 0.4):.2f}"
        rows.append([str(time), dose, ("north", "süd", "")[row % 3], CLASSES[label]])
    return rows


def save(path, rows, delimiter=","):
    path.write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def config(folder):
    train, test = save(folder / "train.csv", table(80, 0)), save(folder / "test.csv", table(40, 1))
    return SETTINGS | {"data": {"train": str(train), "test": str(test), "label": "outcome"}}
