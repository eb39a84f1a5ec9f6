import json
from pathlib import Path

import pytest

from secure_fcil.errors import DataError
from secure_fcil.reporting.result import Result

FORMAT_1 = Path(__file__).parent / "format-1"
FIELDS = json.loads((FORMAT_1 / "result.json").read_text())


def test_format_1_loads_and_saves_unchanged(tmp_path):
    path = Result.load(FORMAT_1).save(tmp_path / "new")
    assert list(path.parent.iterdir()) == [tmp_path / "new" / "result.json"]
    assert json.loads(path.read_text()) == FIELDS


def test_unknown_fields_are_ignored(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(FIELDS | {"added_later": 1}))
    assert Result.load(tmp_path) == Result.load(FORMAT_1)


@pytest.mark.parametrize("directory", [FORMAT_1 / "absent", FORMAT_1 / "result.json"])
def test_missing(directory):
    with pytest.raises(DataError, match="Give the folder of a finished run"):
        Result.load(directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is not JSON"),
        (b"\x80\x81", "it is not JSON"),
        (b"[]", "no format_version"),
        (b'{"format_version": 2}', "has format 2.*Upgrade"),
        (b'{"format_version": 1}', "last_accuracy: Field required"),
        ({"last_accuracy": 62.5}, "last_accuracy: .*less than or equal to 1"),
        ({"seconds": float("nan")}, "seconds: .*finite"),
        ({"accuracy_matrix": [[1.0], [0.5]]}, "not a lower triangle of 2 rows"),
        ({"clients": [{"name": "a", "records": [1]}]}, "records of 'a' has 1 entries for 2 tasks"),
        ({"tasks": []}, "tasks is empty"),
    ],
)
def test_damaged_or_newer(tmp_path, content, message):
    content = content if isinstance(content, bytes) else json.dumps(FIELDS | content).encode()
    (tmp_path / "result.json").write_bytes(content)
    with pytest.raises(DataError, match=message):
        Result.load(tmp_path)


def test_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="cannot be written"):
        Result.load(FORMAT_1).save(tmp_path / "file")
