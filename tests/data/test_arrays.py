import gzip
import struct

import numpy as np
import pytest
import torch

from secure_fcil.config import DataConfig
from secure_fcil.data.sources import load_data
from secure_fcil.errors import ConfigError, DataError

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 0, 1])


def load(source="digits", *, seed=0, train=None, test=None, **keys):
    return load_data(DataConfig(train=str(source), **keys), seed=seed, train=train, test=test)


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def test_digits_are_images_with_a_seeded_stratified_holdout():
    data = load()
    x, _ = data.train.read()
    assert (x.shape[1:], x.min(), x.max()) == ((1, 8, 8), 0, 1)
    assert sorted([*data.train.rows, *data.test.rows]) == list(range(1797))
    assert np.bincount(data.test.labels).tolist() == [36, 36, 35, 37, 36, 36, 36, 36, 35, 36]
    assert load().test.rows.tolist() == data.test.rows.tolist() != load(seed=1).test.rows.tolist()


def test_validating_on_a_holdout_never_opens_the_test_data():
    config = DataConfig(train="digits", test="absent.npz", validate_on_holdout=True)
    data = load_data(config, seed=0, train=(X, Y))
    assert sorted(data.train.labels) == sorted(data.test.labels) == [0, 1]


def test_files_agree_by_class_name_not_by_index(tmp_path):
    np.savez(tmp_path / "train.npz", x=X.astype(np.float16), y=Y, classes=["dog", "cat"])
    np.savez(tmp_path / "test.npz", x=X, y=Y, classes=[b"cat", b"dog"])
    data = load(tmp_path)
    assert (data.schema.kind, data.schema.classes) == ("vector", ("cat", "dog"))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1, 0, 1, 0], [0, 1, 0, 1])
    assert data.train.read()[0].tolist() == X.tolist()


def test_classes_sort_as_numbers_unless_declared():
    pair = (X, np.array([10.0, 9.0, 10.0, 9.0]))
    assert load(train=pair).schema.classes == ("9", "10")
    declared = load(train=pair, test=pair, classes=[10, 11, 9])
    assert declared.train.labels.tolist() == [0, 2, 0, 2]
    assert declared.inferred == ("vector length",)
    assert declared.notes == ("classes with fewer than two training records: '11'",)


def test_only_uint8_images_are_pixels():
    vectors = np.full((4, 3), 255, np.uint8)
    assert load(train=(vectors, Y)).train.read()[0].unique().tolist() == [255]
    assert load(train=(vectors.reshape(4, 3, 1), Y)).train.read()[0].unique().tolist() == [1]
    assert "beyond [0, 1]" in load(train=(np.full((4, 5, 5), 255.0), Y)).notes[0]


def test_channels_may_come_first_or_last():
    images = np.random.default_rng(0).integers(256, size=(4, 3, 5, 6), dtype=np.uint8)
    data = load(train=(images.transpose(0, 2, 3, 1), Y), test=(images, Y))
    assert data.train.stored().tolist() == data.test.stored().tolist() == images.tolist()


def test_arrays_follow_the_image_settings():
    red = np.broadcast_to(np.array([255, 0, 0], np.uint8), (4, 8, 8, 3))
    assert load(train=(red, Y), image_size=4, channels=1).test.stored().tolist() == [[[[76] * 4] * 4]] * 2
    assert load(train=(red[..., 0], Y), channels=3).test.stored().tolist() == [[[[255] * 8] * 8] * 3] * 2


def test_a_torch_dataset_and_tensors_are_read_alike():
    x, y = torch.tensor(X, dtype=torch.bfloat16, requires_grad=True), torch.tensor(Y)
    data = load(train=torch.utils.data.TensorDataset(x, y), test=(x, y[:, None]))
    assert data.train.stored().tolist() == data.test.stored().tolist() == X.tolist()
    assert data.train.labels.tolist() == data.test.labels.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": (np.where(X == 5, np.nan, X), Y)}, "nan in the input at index 2"),
        ({"train": (X * 1e300, Y)}, "1e\\+300.*finite"),
        ({"train": (X[:0], Y[:0])}, "holds no values"),
        ({"train": (X, Y[:3])}, "one label for each input"),
        ({"train": (X, np.eye(4))}, "one label for each input"),
        ({"train": (X, Y + 0.5)}, "label 0.5"),
        ({"train": (X, ["a", None, "b", "a"])}, "missing"),
        ({"train": (X, ["a", " ", "b", "a"])}, "empty label"),
        ({"train": (X, Y * 0)}, "only one class"),
        ({"train": (X, np.arange(4))}, "none can be held out"),
        ({"train": (X, ["flu", "Flu.", "cold", "cold"])}, "both 'Flu.' and 'flu'"),
        ({"train": iter([])}, "Pass an \\(x, y\\) pair"),
        ({"train": (X, ["cat", "dog"] * 2), "test": (X, ["Cat"] * 4)}, "'Cat'.*Did you mean 'cat'"),
        ({"train": (X, Y), "classes": ["0", "2"]}, "'1', which data.classes lacks"),
        ({"train": (X, Y), "test": (X[:, :1], Y)}, "shape \\(1,\\)"),
        ({"test": (X, Y)}, "same kind"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        load(**arguments)


@pytest.mark.parametrize(
    ("keys", "message"), [({"image_size": 8}, "for images"), ({"classes": [0, 1, 0]}, "twice")]
)
def test_settings_that_do_not_fit_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        load(train=(X, Y), **keys)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "never loaded"),
        ({"images": X}, "holds \\['images'\\]"),
        ({"x": X, "y": Y - 1, "classes": ["a", "b"]}, "label -1"),
    ],
)
def test_bad_archives_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.csv", "a.parquet", "a.xlsx", "a-images-idx3-ubyte.gz"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04\xff\xfe"])
def test_an_empty_or_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    write_idx(tmp_path / "a-labels-idx1-ubyte", Y)
    with pytest.raises(DataError, match=name):
        load(tmp_path / name, label="y")


def test_a_missing_source_names_its_neighbour(tmp_path):
    with pytest.raises(DataError, match="holds no data"):
        load(tmp_path)
    (tmp_path / "train.npz").touch()
    with pytest.raises(DataError, match=r"Did you mean 'train\.npz'"):
        load(tmp_path / "trian.npz")


def test_idx_from_a_folder_or_an_images_file(tmp_path):
    images = np.arange(24).reshape(4, 2, 3)
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "train-labels-idx1-ubyte", Y)
    write_idx(tmp_path / "t10k-images.idx3-ubyte", images[1:2])
    with pytest.raises(DataError, match="no labels file"):
        load(tmp_path)
    write_idx(tmp_path / "t10k-labels.idx1-ubyte", Y[1:2])
    data = load(tmp_path)
    assert data.train.stored()[:, 0].tolist() == images.tolist()
    assert (data.test.stored()[0, 0].tolist(), data.test.labels.tolist()) == (images[1].tolist(), [1])
    assert len(load(tmp_path / "train-images-idx3-ubyte.gz").train) == 2
