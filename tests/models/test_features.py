from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from secure_fcil.data.records import Records
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.models.backbones import Backbone
from secure_fcil.models.features import extract_features

CPU = torch.device("cpu")
INPUTS = np.arange(5000, dtype=np.float32).reshape(2500, 2)
RECORDS = Records.of(INPUTS, np.arange(2500) % 3)


class Doubler(nn.Module):
    """`code` stands for the user's forward method: a change to it shows in no weight and no repr."""

    def __init__(self, code=lambda x: x, factor=2.0):
        super().__init__()
        self.code = code
        self.factor = nn.Parameter(torch.tensor(factor))
        self.dropout = nn.Dropout()

    def forward(self, x):
        return self.dropout(self.code(x) * self.factor)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FCIL_CACHE", str(tmp_path))
    return tmp_path / "features"


def extract(module=None, records=RECORDS, on_progress=None):
    return extract_features(Backbone(module or Doubler(), 2, True, "doubler"), records, CPU, on_progress)


def progress_of(module=None, records=RECORDS):
    calls = []
    features = extract(module, records, lambda done, total: calls.append(done))
    return calls, features.stored()


def interrupt():
    def stop(done, total):
        if done == 2048:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extract(on_progress=stop)


def test_features_of_a_subset_in_eval_mode(cache):
    module = Doubler()
    features = extract(module, RECORDS.subset(np.array([4, 0])))
    assert features.source.parent == cache
    assert features.source.stat().st_mode & 0o777 == 0o600
    assert features.array.dtype == np.float32
    assert features.stored().tolist() == [[16, 18], [0, 2]]
    assert features.labels.tolist() == [1, 0]
    assert module.training


def test_pixels_and_transforms_apply():
    pixels = Records.of(np.array([[0, 255]], np.uint8), np.zeros(1))
    assert extract(records=pixels).stored().tolist() == [[0, 2]]
    assert extract(records=replace(pixels, transform=lambda x: x.double() + 1)).stored().tolist() == [[2, 4]]


def test_no_records():
    assert extract(records=RECORDS.subset(slice(0))).read()[0].shape == (0, 2)


def test_same_content_is_computed_once(tmp_path):
    assert progress_of()[0] == [0, 1024, 2048, 2500]
    np.save(tmp_path / "inputs.npy", INPUTS)
    assert progress_of(records=Records.of(tmp_path / "inputs.npy", np.zeros(2500)))[0] == [2500]
    assert progress_of(Doubler(lambda x: x * (1 + 1e-6)))[0] == [2500]


def test_other_inputs_weights_or_code_get_their_own_entry():
    first = extract()
    changed = INPUTS.copy()
    changed[7] = -1
    assert extract(records=Records.of(changed, RECORDS.labels)).stored()[7].tolist() == [-2, -2]
    assert extract(Doubler(factor=3.0)).stored()[1].tolist() == [6, 9]
    assert extract(Doubler(lambda x: x.clamp(max=2))).stored()[1].tolist() == [4, 4]
    np.testing.assert_array_equal(first.stored(), 2 * INPUTS)


def test_a_change_of_code_shows_beside_large_features():
    extract()
    assert extract(Doubler(lambda x: x.clamp(min=0.25))).stored()[0].tolist() == [0.5, 2]


def test_resumes(cache):
    interrupt()
    assert not list(cache.glob("*.npy"))
    calls, features = progress_of()
    assert calls == [2048, 2500]
    np.testing.assert_array_equal(features, 2 * INPUTS)
    assert not [*cache.glob("*.partial"), *cache.glob("*.progress")]


@pytest.mark.parametrize(
    ("suffix", "damage", "start"),
    [
        ("partial", lambda content: content + b"\xff" * 5001, 2048),
        ("partial", lambda content: content[:-3], 2047),
        ("partial", lambda content: b"", 0),
        ("progress", lambda content: b"1024", 1024),
        ("progress", lambda content: b"\0\0", 0),
    ],
)
def test_trusts_only_the_rows_that_reached_the_disk(cache, suffix, damage, start):
    interrupt()
    (path,) = cache.glob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    calls, features = progress_of()
    assert calls[0] == start
    np.testing.assert_array_equal(features, 2 * INPUTS)


@pytest.mark.parametrize("length", [0, 1000])
def test_truncated_entry_is_computed_again(length):
    path = extract().source
    path.write_bytes(path.read_bytes()[:length])
    np.testing.assert_array_equal(extract().stored(), 2 * INPUTS)


def test_concurrent_callers_share_one_extraction():
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda _: progress_of(), range(3)))
    assert sorted(len(calls) for calls, _ in outcomes) == [1, 1, 4]


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        (lambda x: 1 / (x - 3000), DataError, "NaN or infinite"),
        (lambda x: x[:1000], ConfigError, r"returns shape \[1000, 2\] for 1024 inputs"),
    ],
)
def test_bad_features_leave_no_entry(cache, code, error, message):
    with pytest.raises(error, match=message):
        extract(Doubler(code))
    assert not list(cache.glob("*.npy"))


def test_cache_that_cannot_be_written(cache):
    cache.write_text("a file in the way")
    with pytest.raises(DataError, match="set SECURE_FCIL_CACHE"):
        extract()
