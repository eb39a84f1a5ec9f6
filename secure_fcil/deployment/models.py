"""The last finished task's model, which a client keeps encrypted under a key of its own."""

from dataclasses import replace

from secure_fcil.deployment.credentials import STORAGE_KEY
from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.federation.checkpoints import Checkpoints, Snapshot
from secure_fcil.methods.interface import State
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import StateSeal
from secure_fcil.transport.codec import from_blocks, to_blocks


class Models:
    """A snapshot's `exchange` is here the number of tasks learned, and its carry the client's own state."""

    def __init__(self, site: Site, run: str) -> None:
        self._checkpoints = Checkpoints(site / state_folder("client", run), mirrored=True)
        self._seal = StateSeal(FederationKey.load(site / STORAGE_KEY), run)
        latest = self._checkpoints.latest()
        self.tasks, self.left = latest.exchange, bool(latest.dismissed)

    def save(self, task: int, state: State, local: State) -> None:
        self.tasks, self.left = task + 1, False
        sealed = (self._seal.seal_state(to_blocks(part), self.tasks, "model") for part in (state, local))
        self._checkpoints.save(Snapshot(self.tasks, next(sealed), next(sealed)))

    def mark_left(self, client: str) -> None:
        self._checkpoints.save(replace(self._checkpoints.latest(), dismissed=[client]))

    def load(self) -> tuple[State, State]:
        latest = self._checkpoints.latest()
        state, local = (
            self._seal.open_state(part, latest.exchange, "model") for part in (latest.state, latest.carry)
        )
        return from_blocks(state), from_blocks(local)
