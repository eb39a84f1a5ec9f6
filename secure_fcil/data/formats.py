"""Choose the reader for a source. A reader's library is imported only when its format is met."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from secure_fcil.config import DataConfig
from secure_fcil.data.arrays import read_digits, read_npz
from secure_fcil.data.folders import image_folder, is_image, visible_files
from secure_fcil.data.idx import holds_images, idx_folder, read_idx
from secure_fcil.data.parts import SPLIT_WORDS, Part, Source, reading, split_named
from secure_fcil.errors import DataError
from secure_fcil.files import check_exists

DELIMITED = (".csv", ".tsv", ".txt")
_EXPECTED = (
    "a folder with a subfolder of images for each class, or a .csv, .tsv, .parquet, .npz or IDX images file"
)


def open_source(name: str, config: DataConfig) -> Source:
    """The splits of "digits", "hf:owner/name" or a path. A source without splits is all "train"."""
    if name == "digits":
        return {"train": read_digits}
    if name.startswith("hf:"):
        from secure_fcil.data.hub import hub_source

        return hub_source(name, config)
    path = Path(name)
    with reading(path, "data"):
        if path.is_dir():
            return _open_folder(path, config)
        check_exists(path)
    return {"train": _file_reader(path, config)}


def _file_reader(path: Path, config: DataConfig) -> Callable[[], Part]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return partial(read_npz, path)
    if suffix in DELIMITED:
        from secure_fcil.data.delimited import read_delimited

        return partial(read_delimited, path, config)
    if suffix == ".parquet":
        from secure_fcil.data.parquet import read_parquet

        return partial(read_parquet, str(path), [path], config)
    if holds_images(path):
        return partial(read_idx, path)
    raise DataError(f"{path} is not in a known format. Give {_EXPECTED}.")


def _open_folder(folder: Path, config: DataConfig) -> Source:
    files = list(visible_files(folder))
    top = [folder / file[0] for file in files if len(file) == 1]
    if idx := [path for path in top if holds_images(path)]:
        return idx_folder(folder, idx)
    has_images = any(map(is_image, files))
    shards = ["/".join(file) for file in files if file[-1].lower().endswith(".parquet")]
    # A copy of a hub repository may have pictures for its README beside the data.
    if shards and (not has_images or "train" in map(split_named, shards)):
        from secure_fcil.data.parquet import parquet_splits, read_parquet

        return {
            split: partial(read_parquet, f"{folder} ({split})", [folder / name for name in names], config)
            for split, names in parquet_splits(str(folder), shards).items()
        }
    if has_images:
        return image_folder(folder, files)
    named = [
        path
        for path in top
        if path.stem.lower() in SPLIT_WORDS and path.suffix.lower() in (".npz", *DELIMITED)
    ]
    source: Source = {SPLIT_WORDS[path.stem.lower()]: _file_reader(path, config) for path in named}
    if len(source) < len(named):
        raise DataError(f"{folder} has a split in two formats. Name the files in data.train and data.test.")
    if not source:
        raise DataError(f"{folder} holds no data that can be read. Give {_EXPECTED}.")
    return source
