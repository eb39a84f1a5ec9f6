"""Data sets on the Hugging Face hub, as hf:owner/name or hf:owner/name/subset."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from secure_fcil.config import DataConfig
from secure_fcil.data.parquet import parquet_splits, read_parquet
from secure_fcil.data.parts import Part, Source
from secure_fcil.errors import ConfigError, DataError

# The hub keeps Parquet copies of data sets in other formats on the second branch.
_REVISIONS = ("main", "refs/convert/parquet")


def hub_source(name: str, config: DataConfig) -> Source:
    parts = name.removeprefix("hf:").split("/")
    if len(parts) < 2 or not all(parts):
        raise ConfigError(f"{name!r} does not name a data set. Write hf:owner/name or hf:owner/name/subset.")
    repository = "/".join(parts[:2])
    revision, files = _parquet_files(repository)

    def download(split: str, names: list[str]) -> Part:
        with _asking(repository):
            paths = [
                huggingface_hub.hf_hub_download(repository, file, repo_type="dataset", revision=revision)
                for file in names
            ]
        return read_parquet(f"{name} ({split})", [Path(str(path)) for path in paths], config)

    splits = parquet_splits(f"hf:{repository}", files, "/".join(parts[2:]) or None)
    return {split: partial(download, split, names) for split, names in splits.items()}


def _parquet_files(repository: str) -> tuple[str, list[str]]:
    for revision in _REVISIONS:
        with _asking(repository):
            try:
                files = huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=revision)
            except RevisionNotFoundError:
                continue
        if found := [file for file in files if file.lower().endswith(".parquet")]:
            return revision, found
    raise DataError(f"hf:{repository} has no Parquet files. Download it and give the path of its data.")


@contextmanager
def _asking(repository: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise DataError(
            f"hf:{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except RepositoryNotFoundError as error:
        raise DataError(
            f"hf:{repository} is not a data set on the hub. Check the name or, if it is private, "
            "run `hf auth login`."
        ) from error
    # Network failures arrive as the errors of the hub's HTTP library, which differs between its versions.
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(". ")
        raise DataError(
            f"hf:{repository} cannot be downloaded: {reason}. Check the name and the connection, or give the "
            "path of a folder with its Parquet files."
        ) from error
