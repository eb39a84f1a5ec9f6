"""A site's folder: its configuration, and where its keys and state lie beside it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import tomlkit
from filelock import FileLock, Timeout

from secure_fcil.config import Config, DeploymentConfig
from secure_fcil.config_file import Overrides, load_config, validated
from secure_fcil.errors import ConfigError, FederationError, PrivacyError
from secure_fcil.files import replacing

CONFIG = "federation.toml"


@dataclass(frozen=True)
class Site:
    """`public` may be sent to anyone. `private` and `state` never leave."""

    folder: Path
    overrides: Overrides = ()

    @classmethod
    def at(cls, folder: str | PathLike[str], overrides: Overrides = ()) -> Site:
        path = Path(folder).resolve()
        if path.is_file():
            raise ConfigError(f"{path} is a file. Give the site's folder, which holds its {CONFIG}.")
        return cls(path, overrides)

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    @property
    def exists(self) -> bool:
        return (self / CONFIG).is_file() and (self / "private").is_dir()

    @property
    def is_client(self) -> bool:
        return (self / "private/client.key").exists()

    def settings(self) -> tuple[Config, DeploymentConfig]:
        config = load_config(self / CONFIG, self.overrides)
        return config, _checked(config, self / CONFIG)

    def read(self, name: str, fix: str) -> bytes:
        try:
            return (self / name).read_bytes()
        except OSError as error:
            raise ConfigError(f"{self / name} cannot be read: {error.strerror}. {fix}") from error

    def write(self, name: str, content: bytes) -> None:
        path, public = self / name, not name.startswith(("private/", "state/"))
        with self.writing(path):
            path.parent.mkdir(0o755 if public else 0o700, parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(content)
                if public and path.exists():
                    shutil.copymode(path, temporary)
                elif public:
                    temporary.chmod(0o644)
                if (owner := self.folder.stat()).st_uid != 0 == temporary.stat().st_uid:
                    # A command under sudo must not lock the service out of its own files.
                    shutil.chown(temporary, owner.st_uid, owner.st_gid)

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FederationError(
                f"{path} cannot be written: {error.strerror}. Free some space or give this user access, "
                "then give the command again."
            ) from error

    @contextmanager
    def editing(self) -> Iterator[Any]:
        """The configuration as a document. It is saved, comments and all, only if it is still valid."""
        self.settings()
        document = tomlkit.parse((self / CONFIG).read_text(encoding="utf-8-sig"))
        yield document
        validated(Config, document.unwrap())
        self.write(CONFIG, document.as_string().encode())

    def stamp(self) -> list[bytes | None]:
        """Differs once a file has changed that a running server or client must read again."""
        paths = [self / CONFIG, self / "private/members.json", *sorted((self / "public").glob("[!.]*.*"))]
        return list(map(_content, paths))

    @contextmanager
    def running(self, role: str) -> Iterator[None]:
        """Keep a second process of this role out, and clear away what a killed one left half written."""
        lock = FileLock(self / f"state/{role}.lock", timeout=0)
        with self.writing(self / "state"):
            (self / "state").mkdir(0o700, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise FederationError(f"A {role} is already running in {self.folder}.") from None
        try:
            for path in (self / "state").glob(f"{role}-*/.*"):
                path.unlink()
            yield
        finally:
            lock.release()


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _checked(config: Config, path: Path) -> DeploymentConfig:
    if config.deployment is None:
        raise ConfigError(f"{path} has no [deployment] section. `secure-fcil init` drafts a config with one.")
    if "epsilon" not in config.privacy.model_fields_set:
        raise PrivacyError(
            f'{path} does not state privacy.epsilon. Set it to a number, such as 8.0, or to "off". Without '
            "it, every client reads exact totals, which can give records away."
        )
    if not config.deployment.confirmed:
        raise PrivacyError(
            f"{path} is a draft. What it says under [data] comes from a sample, and every site will read it. "
            "Check that all of it may be public, then set deployment.confirmed = true."
        )
    if config.tasks.classes is None or config.tasks.returning != "same":
        raise ConfigError(
            "A deployment names each task's classes in tasks.classes, and a class that returns has the same "
            "records. Remove tasks.count, tasks.sizes and tasks.returning."
        )
    if config.federation.clients_per_round or config.federation.timeout:
        raise ConfigError(
            "federation.clients_per_round and federation.timeout are for runs on one machine. Remove them; "
            "a deployment has deployment.quorum and deployment.deadline."
        )
    return config.deployment


def extend(table: Any, key: str, items: list[Any]) -> None:
    """Append to a list in a document, which need not be there yet."""
    table.setdefault(key, []).extend(items)


def state_folder(role: str, run: str) -> str:
    return f"state/{role}-{run}"
