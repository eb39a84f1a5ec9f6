"""An image set is never in memory as a whole, neither while it is decoded nor while it is read."""

import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from secure_fcil.config import DataConfig
from secure_fcil.data.records import Records
from secure_fcil.data.sources import load_data

COUNT, SIDE = 2000, 96


def write_images(folder, form, count):
    """Image i is all i % 250. BMP is not compressed, so the files are as large as the pixels."""
    pictures = []
    for index in range(count):
        buffer = io.BytesIO()
        Image.new("L", (SIDE, SIDE), index % 250).save(buffer, "BMP")
        pictures.append(buffer.getvalue())
    labels = ["a", "b"] * (count // 2)
    for label in "ab":
        (folder / label).mkdir(parents=True)
    if form == "parquet":
        pq.write_table(pa.table({"image": pictures, "label": labels}), folder / "train.parquet")
    else:
        for index, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
            (folder / label / f"{index:04}.bmp").write_bytes(picture)
    return DataConfig(train=str(folder))


@pytest.mark.parametrize("form", ["folders", "parquet"])
def test_memory_stays_far_below_the_size_of_the_images(tmp_path, monkeypatch, form):
    # The number of batches in flight follows the number of cores.
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    # A small set first, so that imports are not counted.
    load_data(write_images(tmp_path / "small", form, 4), seed=0)
    config = write_images(tmp_path / "large", form, COUNT)
    tracemalloc.start()
    try:
        data = load_data(config, seed=0)
        total = 0
        for records in (data.train, data.test):
            for part in records.detached().split(50):
                x, y = part.read()
                values = (x[:, 0, -1, -1] * 255).round().long()
                assert (values % 2).tolist() == y.tolist()
                total += values.sum().item()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 8 * sum(range(250))
    assert peak < COUNT * SIDE**2 / 4


def test_large_inputs_come_in_smaller_parts():
    images = np.broadcast_to(np.uint8(0), (10, 1, 1024, 1024))
    assert [len(part) for part in Records.of(images, np.zeros(10)).split()] == [4, 4, 2]


def test_detached_records_carry_no_other_rows():
    records = Records.of(np.arange(5.0)[:, None], np.arange(5)).subset(np.array([3, 1])).detached()
    assert records.source.tolist() == records.stored().tolist() == [[3], [1]]
    assert records.labels.tolist() == [3, 1]
