"""A trained model, apart from the folder that held it and from any records."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from secure_fcil.errors import ConfigError, suggest
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.program import Program
from secure_fcil.federation.reopening import Given, check_client, reopened, state_after
from secure_fcil.methods.interface import State
from secure_fcil.models.backbones import Backbone
from secure_fcil.transport.codec import from_blocks


@dataclass(frozen=True)
class Trained:
    """The model after `task`. `ahead` is the frozen part of the backbone that runs before the program's.

    `own` is a client's local state and place, for its personal model.
    """

    program: Program
    ahead: Backbone | None
    task: int
    state: State
    own: tuple[State, int] | None = None

    def predictor(self) -> nn.Module:
        """From the program's inputs to a score for each class of `context.arrived(task)`."""
        method, name = self.program.method, self.program.config.method.name
        with self.program.computing(self.task, "evaluation"):
            model = (
                method.personal_predictor(self.task, self.state, *self.own)
                if self.own
                else method.predictor(self.task, self.state)
            )
        if model is not None:
            return model
        if self.own:
            raise ConfigError(f"{name} has one model for all clients. Leave out --client.")
        raise ConfigError(
            f"{name} has no global model, only each client's own. "
            f"Name a client with --client. {suggest('', self.program.clients)}"
        )


def trained_in_run(path: Path, client: str | None, given: Given) -> Trained:
    """The last model of a finished run, on the CPU: the global one, or `client`'s own."""
    with reopened(path, given, "export", {"device": "cpu"}) as (experiment, directory, _):
        program, own = experiment.program, None
        task = len(program.context.curriculum.tasks) - 1
        if client is not None:
            check_client(program, client)
            with open_store(directory.store(client), directory.run) as store:
                local = from_blocks(blocks) if (blocks := store.personal_after(task)) else {}
            own = local, program.clients.index(client)
        return Trained(program, experiment.ahead, task, state_after(program, directory, task), own)
