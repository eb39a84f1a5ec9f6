"""The folder of a one-machine run: what it was started with, its key, its ledgers and its checkpoints."""

import json
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, FederationError, PrivacyError
from secure_fcil.federation.checkpoints import Checkpoints
from secure_fcil.federation.client_store import create_store
from secure_fcil.files import sync_directory, write_atomically
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.reporting.result import FILE_NAME as RESULT

FORMAT_VERSION = 1

MANIFEST, _CLIENTS, _SERVER, _KEY = "run.json", "clients", "server", "federation.key"
# These change how a run is carried out or where its files are, but not what it is.
_FREE = {"device", *(f"data.{key}" for key in ("train", "test", "public"))}
_FREE |= {f"federation.{key}" for key in ("port", "timeout", "threads", "workers")}


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    run: str
    encrypted: bool

    @property
    def finished(self) -> bool:
        return (self.path / RESULT).exists()

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / _SERVER)

    def store(self, client: str) -> Path:
        return self.path / _CLIENTS / f"{client}.sqlite"

    def key(self) -> FederationKey | None:
        return FederationKey.load(self.path / _CLIENTS / _KEY) if self.encrypted else None


@contextmanager
def open_run(
    path: Path,
    config: Config,
    digests: Mapping[str, str],
    clients: Sequence[str],
    fix: str = "Choose another --out",
) -> Iterator[RunDirectory]:
    """Start a run in `path`, or go on with the same one, and keep other processes out meanwhile."""
    path = path.resolve()
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / ".lock", timeout=0))
            run = _run_id(path, config.model_dump(mode="json"), dict(digests), fix)
            directory = RunDirectory(path, run, config.privacy.encryption)
            if not (directory.finished or (path / _CLIENTS).exists()):
                _create_clients(directory, clients)
        except Timeout:
            raise FederationError(
                f"Another run is using {path}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise ConfigError(f"{path} cannot be used: {error.strerror}. Choose another --out.") from error
        yield directory


def check_begun(path: Path) -> None:
    if not ((path / MANIFEST).exists() and (path / _CLIENTS).exists()):
        raise PrivacyError(
            f"{path} has lost its ledgers. They hold what the records have spent, so the run does not go "
            "on without them. Put them back."
        )


def begun_run(path: Path, config: Config, digests: Mapping[str, str]) -> RunDirectory:
    """The run that a launcher has open in `path`, for its clients on another machine."""
    check_begun(path)
    fix = "Give each of the cluster's nodes the same data and versions"
    run = _run_id(path, config.model_dump(mode="json"), dict(digests), fix)
    return RunDirectory(path, run, config.privacy.encryption)


def _run_id(path: Path, config: dict[str, Any], digests: dict[str, str], fix: str) -> str:
    manifest = path / MANIFEST
    if not manifest.exists():
        if taken := [name for name in (_CLIENTS, _SERVER, RESULT) if (path / name).exists()]:
            raise ConfigError(f"{path} holds {taken[0]!r} but no {MANIFEST}. Choose another --out.")
        fields = {"format_version": FORMAT_VERSION, "run": secrets.token_hex(16)}
        text = json.dumps(fields | {"config": config, "digests": digests}, indent=2)
        write_atomically(manifest, [text.encode(), b"\n"])
    with _manifest(path) as stored:
        before, now = dict(_flat(stored["config"])), dict(_flat(config))
        changes = [
            f"{key} was {json.dumps(value)} and is now {json.dumps(now.get(key))}"
            for key, value in before.items()
            if key not in _FREE and now.get(key) != value
        ] or [
            f"the {name} has changed" for name, value in stored["digests"].items() if digests[name] != value
        ]
        run = stored["run"]
    if changes:
        raise ConfigError(f"{path} holds another run: {'; '.join(changes[:5])}. {fix}, or undo the change.")
    return run


@contextmanager
def _manifest(path: Path) -> Iterator[dict[str, Any]]:
    manifest = path / MANIFEST
    try:
        stored = json.loads(manifest.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise FederationError(f"{manifest} was written by a newer secure-fcil. Upgrade to read it.")
        yield stored
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FederationError(
            f"{manifest} is missing or damaged. Restore it, or choose another --out."
        ) from error


def stored_config(path: Path) -> dict[str, Any]:
    """The resolved configuration that the run in `path` was started with."""
    with _manifest(path) as stored:
        return dict(stored["config"])


def _flat(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, keys in config.items():
        if isinstance(keys, dict):
            yield from ((f"{section}.{key}", value) for key, value in keys.items())
        else:
            yield section, keys


def _create_clients(directory: RunDirectory, clients: Sequence[str]) -> None:
    """All ledgers and the key, or none of them."""
    if (directory.path / _SERVER).exists():
        raise PrivacyError(
            f"{directory.path / _CLIENTS} is missing. It holds the key and what the records have spent, "
            "so the run does not go on without it. Put it back."
        )
    draft = Path(tempfile.mkdtemp(dir=directory.path, prefix=f".{_CLIENTS}."))
    for client in clients:
        create_store(draft / directory.store(client).name)
    if directory.encrypted:
        FederationKey().save(draft / _KEY)
    draft.rename(directory.path / _CLIENTS)
    sync_directory(directory.path)
