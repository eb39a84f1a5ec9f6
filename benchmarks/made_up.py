"""Made-up data sets of any size, in each format, with a config beside them."""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv, parquet

SIDE = 16


def vectors(records: int, classes: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    draw, y = np.random.default_rng(0), np.arange(records) % classes
    centres = draw.standard_normal((classes, width), np.float32)
    return centres[y] + 2 * draw.standard_normal((records, width), np.float32), y


def write(folder: Path, form: str, records: int, classes: int = 10, width: int = 64) -> Path:
    """`form` is npz, csv or parquet for vectors, and png, idx or pixels for images. Returns the config."""
    folder.mkdir(parents=True, exist_ok=True)
    images = form in ("png", "idx", "pixels")
    x, y = vectors(records, classes, SIDE**2 if images else width)
    x = (128 + 20 * x).clip(0, 255).astype(np.uint8).reshape(-1, SIDE, SIDE) if images else x
    name = {"png": "images", "idx": "images-idx3-ubyte", "pixels": "data.npz"}.get(form, f"data.{form}")
    if form == "png":
        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            (folder / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / name / str(label) / f"{index}.png")
    elif form == "idx":
        (folder / name).write_bytes(struct.pack(">4I", 0x803, *x.shape) + x.tobytes())
        labels = struct.pack(">2I", 0x801, len(y)) + y.astype(np.uint8).tobytes()
        (folder / "labels-idx1-ubyte").write_bytes(labels)
    elif form in ("csv", "parquet"):
        table = pa.table({f"x{index}": column for index, column in enumerate(x.T.copy())} | {"label": y})
        (csv.write_csv if form == "csv" else parquet.write_table)(table, folder / name)
    else:
        np.savez(folder / name, x=x[:, None] if images else x, y=y)
    label = 'label = "label"\n' * (form in ("csv", "parquet"))
    (folder / "config.toml").write_text(f'[data]\ntrain = "{name}"\n{label}[tasks]\ncount = 2\n')
    return folder / "config.toml"
