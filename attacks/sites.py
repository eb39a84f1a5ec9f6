"""A deployed client's site as a finished run, in which that client attacks its own releases."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from attacks.finished import FinishedRun
from secure_fcil.data.own import load_own_data
from secure_fcil.data.sources import Dataset
from secure_fcil.deployment.credentials import own_request
from secure_fcil.deployment.models import learned, own_store
from secure_fcil.deployment.results import OwnResults
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.federation.experiment import Experiment
from secure_fcil.federation.reopening import Given


@dataclass(frozen=True)
class _OwnPart(Experiment):
    hand: list[np.ndarray]

    @cached_property
    def hands(self) -> list[list[np.ndarray]]:
        """Only this client's is ever read."""
        return [self.hand] * len(self.program.clients)


@contextmanager
def finished_site(site: Site, client: str | None) -> Iterator[FinishedRun]:
    (design, deployment, models), name = learned(site), own_request(site).name
    program = design.program
    if client not in (None, name):
        raise ConfigError(f"This is the site of {name!r}, and holds no other client's releases.")
    if models.tasks < len(program.context.curriculum.tasks):
        raise ConfigError(f"{site.folder} has tasks to learn. Run `secure-fcil client` until it ends.")
    with site.running("client"):
        data = load_own_data(program.config)
        for number, digest in OwnResults.of(site, deployment.id).digests.items():
            if data.digest(number - 1) != digest:
                raise DataError(
                    f"The records of task {number} have changed since. The attack needs them as they were."
                )
        dataset = Dataset(program.context.schema, data.train, data.test, (), ())
        experiment = _OwnPart(**vars(design), dataset=dataset, hand=data.tasks)
        yield FinishedRun(
            experiment,
            lambda _: own_store(site, deployment.id),
            models.state_after,
            [name],
            Given(),
            deployment,
        )
