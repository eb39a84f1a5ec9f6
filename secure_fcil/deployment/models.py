"""What a client stores under a key of its own: its database, and the model after each task."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from secure_fcil.config import DeploymentConfig
from secure_fcil.deployment.agreement import check_terms, designed, public_charter
from secure_fcil.deployment.credentials import LEDGER, STORAGE_KEY, own_request
from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.errors import ConfigError
from secure_fcil.federation.checkpoints import Checkpoints, Snapshot
from secure_fcil.federation.client_store import ClientStore, open_store
from secure_fcil.federation.design import Design
from secure_fcil.federation.trained import Trained
from secure_fcil.methods.interface import State
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import StateSeal
from secure_fcil.transport.codec import from_blocks, to_blocks


def own_store(site: Site, run: str) -> AbstractContextManager[ClientStore]:
    return open_store(site / LEDGER, run, FederationKey.load(site / STORAGE_KEY))


class Models:
    """A snapshot's `exchange` is here the number of tasks learned, and its carry the client's own state."""

    def __init__(self, site: Site, run: str) -> None:
        self._checkpoints = Checkpoints(site / state_folder("client", run), mirrored=True)
        self._seal = StateSeal(FederationKey.load(site / STORAGE_KEY), run)
        self._latest = self._checkpoints.latest()

    @property
    def tasks(self) -> int:
        return self._latest.exchange

    @property
    def left(self) -> bool:
        return bool(self._latest.dismissed)

    def save(self, task: int, state: State, local: State) -> None:
        shared, own = (self._seal.seal_state(to_blocks(part), task + 1, "model") for part in (state, local))
        self._latest = Snapshot(task + 1, shared, own)
        self._checkpoints.save(self._latest, task)

    def mark_left(self, client: str) -> None:
        self._checkpoints.save(replace(self._latest, dismissed=[client]))

    def load(self) -> tuple[State, State]:
        return self._opened(self._latest.state, self.tasks), self._opened(self._latest.carry, self.tasks)

    def state_after(self, task: int) -> State:
        return self._opened(self._checkpoints.after_task(task).state, task + 1)

    def _opened(self, blocks: Sequence[bytes], tasks: int) -> State:
        return from_blocks(self._seal.open_state(blocks, tasks, "model"))


def learned(site: Site) -> tuple[Design, DeploymentConfig, Models]:
    """A client's site that has finished a task, under the settings with which it did."""
    config, deployment = site.settings()
    if not site.is_client:
        raise ConfigError(f"{site.folder} is no client's site. The model is kept by the clients alone.")
    if not (models := Models(site, deployment.id)).tasks:
        raise ConfigError(f"{site.folder} has no model yet. Run `secure-fcil client` until a task is done.")
    design = designed(config, deployment)
    charter = public_charter(design, deployment)
    check_terms(site, "client", charter, models.tasks)
    return design, deployment, models


def trained_at_site(site: Site, client: str | None) -> Trained:
    """The model of the last finished task, on the CPU: the global one, or `client`'s own."""
    design, _, models = learned(replace(site, overrides={"device": "cpu"}))
    if client not in (None, name := own_request(site).name):
        raise ConfigError(f"This is the site of {name!r}, and holds no other client's own model.")
    state, local = models.load()
    own = (local, design.program.clients.index(name)) if client else None
    return Trained(design.program, design.ahead, models.tasks - 1, state, own)
