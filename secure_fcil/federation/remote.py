"""A run's clients on a cluster's node, which is told only the run's folder and the server's address.

Records, keys and ledgers are read from the shared file system, and so never enter Ray's object store.
"""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from functools import partial
from pathlib import Path

from secure_fcil.config import Config
from secure_fcil.federation.client import Member
from secure_fcil.federation.crew import Crew
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.processes import allow_open_files
from secure_fcil.federation.run_directory import begun_run
from secure_fcil.progress import Display
from secure_fcil.transport.certificates import Identity


@contextmanager
def remote_crew(
    folder: Path, config: Config, address: str, identities: Mapping[str, Identity]
) -> Iterator[Callable[[Sequence[int]], None]]:
    """A job that runs the clients at the given places. Their identities are on disk while the block runs."""
    with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".identities.") as file:
        json.dump({name: [pem.decode() for pem in astuple(own)] for name, own in identities.items()}, file)
        file.flush()
        os.fsync(file.fileno())
        yield partial(_take_part, folder, config, address, Path(file.name))


def _take_part(folder: Path, config: Config, address: str, identities: Path, places: Sequence[int]) -> None:
    experiment = prepare(config)
    program, shards = experiment.program, experiment.shards(Display())
    directory = begun_run(folder, program.config, experiment.digests())
    names = {place: program.clients[place] for place in places}
    members = [Member(name, shards[place], directory.store(name)) for place, name in names.items()]
    stored = json.loads(identities.read_bytes())
    own = {name: Identity(*map(str.encode, stored[name])) for name in names.values()}
    allow_open_files()
    Crew(program, directory.run, directory.key(), members).dial(address, own)
