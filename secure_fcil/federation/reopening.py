"""Opens the folder of a finished run again, with the program that it was run with."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import nn

from secure_fcil.config_file import IN_MEMORY, Overrides, load_config
from secure_fcil.errors import ConfigError, DataError, suggest
from secure_fcil.federation.experiment import Experiment, prepare
from secure_fcil.federation.program import Program
from secure_fcil.federation.run_directory import RunDirectory, open_run, stored_config
from secure_fcil.methods.interface import State
from secure_fcil.privacy.seal import make_seal
from secure_fcil.reporting.result import Result


class Given(NamedTuple):
    """What a run was given in Python, and its folder therefore lacks."""

    model: nn.Module | None = None
    train: object = None
    test: object = None


@contextmanager
def reopened(
    path: Path, given: Given, command: str, overrides: Overrides = ()
) -> Iterator[tuple[Experiment, RunDirectory, Result]]:
    """`command` names the caller in messages. The run's data and initial model must be as they were."""
    result, fields = Result.load(path), stored_config(path)
    if fields["data"]["train"] == IN_MEMORY and given.train is None:
        raise ConfigError(
            f"{path} was run on data given in Python. "
            f"Call secure_fcil.{command} with the same train= and test=."
        )
    config = load_config(fields, overrides, train=None if given.train is None else IN_MEMORY)
    try:
        experiment = prepare(config, **given._asdict())
    except DataError as error:
        raise DataError(
            f"The {command} needs the data of {path}, unchanged and where it was during the run. {error}"
        ) from error
    program, fix = experiment.program, f"Give the {command} what the run was given"
    with open_run(path, program.config, experiment.digests(), program.clients, fix) as directory:
        yield experiment, directory, result


def state_after(program: Program, directory: RunDirectory, task: int) -> State:
    stored = directory.checkpoints.after_task(task)
    seal = make_seal(directory.key(), directory.run, len(program.clients))
    return program.open_state(stored.exchange, stored.state, seal)


def check_client(program: Program, client: str) -> None:
    if client not in program.clients:
        raise ConfigError(f"{client!r} is no client of this run. {suggest(client, program.clients)}")
