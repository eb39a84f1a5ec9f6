"""Image data sets in Parquet, from a folder and from a mock of the hub."""

import io
import json
from unittest.mock import MagicMock, create_autospec

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from PIL import Image

from secure_fcil.config import DataConfig
from secure_fcil.data.sources import load_data
from secure_fcil.errors import ConfigError, DataError


def picture(value):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), value).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write(path, values, labels=(0, 1), columns=("label",)):
    images = [picture(value) if isinstance(value, int) else value for value in values]
    features = {name: {"names": ["dog", "cat"], "_type": "ClassLabel"} for name in columns}
    metadata = {"huggingface": json.dumps({"info": {"features": {"img": {"_type": "Image"}, **features}}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, **dict.fromkeys(columns, labels)}, metadata=metadata), path)


def load(source, **keys):
    return load_data(DataConfig(train=str(source), **keys), seed=0)


def pixels(records):
    return records.stored()[:, 0, 0, 0].tolist()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path/REVISION as the data set me/pets, and lists the files that were downloaded."""
    downloaded = []

    def list_files(repo_id, *, repo_type, revision):
        if (repo_id, repo_type) != ("me/pets", "dataset"):
            error = GatedRepoError if repo_id == "me/gated" else RepositoryNotFoundError
            raise error("refused", response=MagicMock())
        if not (root := tmp_path / revision).exists():
            raise RevisionNotFoundError("absent", response=MagicMock())
        return ["README.md", *(file.relative_to(root).as_posix() for file in root.rglob("*.parquet"))]

    def download(repo_id, filename, *, repo_type, revision):
        assert (repo_id, repo_type) == ("me/pets", "dataset")
        downloaded.append(filename)
        return str(tmp_path / revision / filename)

    for name, fake in {"list_repo_files": list_files, "hf_hub_download": download}.items():
        monkeypatch.setattr(
            huggingface_hub, name, create_autospec(getattr(huggingface_hub, name), side_effect=fake)
        )
    return downloaded


@pytest.mark.parametrize(
    "layout",
    [
        "main/data/{split}-0000{shard}-of-00002-a1b2.parquet",
        "main/{split}/{split}_{shard}.parquet",
        "refs/convert/parquet/default/{split}/000{shard}.parquet",
    ],
)
def test_the_usual_layouts(tmp_path, hub, layout):
    for split, base in (("train", 0), ("test", 10), ("validation", 20)):
        for shard in range(2):
            write(tmp_path / layout.format(split=split, shard=shard), [base + shard], [shard])
    data = load("hf:me/pets")
    assert (data.schema.classes, data.train.labels.tolist()) == (("cat", "dog"), [1, 0])
    assert (pixels(data.train), pixels(data.test)) == ([0, 1], [10, 11])
    assert len(hub) == 4


def test_several_subsets_need_a_choice(tmp_path, hub):
    write(tmp_path / "main/small/train.parquet", [1, 2])
    write(tmp_path / "main/small/test.parquet", [3, 4])
    write(tmp_path / "main/large/train.parquet", [5, 6])
    with pytest.raises(DataError, match="Name one, as in hf:me/pets/small"):
        load("hf:me/pets")
    with pytest.raises(DataError, match="Did you mean 'small'"):
        load("hf:me/pets/smal")
    assert not hub
    data = load("hf:me/pets/large", test="hf:me/pets/small")
    assert (pixels(data.train), pixels(data.test)) == ([5, 6], [3, 4])


@pytest.mark.parametrize(
    ("name", "message"),
    [("me/typo", "Check the name"), ("me/gated", "Accept its terms"), ("me/pets", "no Parquet files")],
)
def test_refusals_of_the_hub_are_explained(hub, name, message):
    with pytest.raises(DataError, match=message):
        load(f"hf:{name}")


def test_a_network_failure_is_explained(hub):
    huggingface_hub.list_repo_files.side_effect = ConnectionError("no route")
    with pytest.raises(DataError, match="cannot be downloaded: no route"):
        load("hf:me/pets")


def test_a_test_split_with_withheld_labels_gives_way_to_validation(tmp_path):
    write(tmp_path / "train.parquet", [1, 2])
    write(tmp_path / "test.parquet", [3, 4], [-1, -1])
    write(tmp_path / "validation.parquet", [5, 6])
    assert pixels(load(tmp_path).test) == [5, 6]


def test_two_label_columns_need_a_choice(tmp_path):
    write(tmp_path / "pets.parquet", [1, 2, 3, 4], [0, 1, 0, 1], columns=("fine", "coarse"))
    with pytest.raises(ConfigError, match=r"data\.label is not set.*'fine', 'coarse'"):
        load(tmp_path / "pets.parquet")
    assert load(tmp_path / "pets.parquet", label="fine").schema.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("name", "second", "message"),
    [
        ("train.parquet", {"bytes": None, "path": "cat.png"}, "Row 2 .* holds no image"),
        ("train.parquet", {"bytes": b"junk", "path": None}, "Row 2 .* cannot be read as an image"),
        ("train-00000-of-00002.parquet", 2, "1 of its 2 files"),
    ],
)
def test_incomplete_data_is_refused(tmp_path, name, second, message):
    write(tmp_path / name, [1, second])
    with pytest.raises(DataError, match=message):
        load(tmp_path)
