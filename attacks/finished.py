"""A finished run, opened again: its program, its clients' samples and, for the scorer, its data."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from attacks.attackers.priors import Prior
from attacks.attackers.view import Function
from attacks.options import Options
from attacks.scoring import Scorer
from secure_fcil.config import DeploymentConfig
from secure_fcil.data.records import Records
from secure_fcil.errors import DataError
from secure_fcil.federation.client_store import ClientStore, open_store
from secure_fcil.federation.experiment import Experiment
from secure_fcil.federation.reopening import Given, check_client, reopened, state_after
from secure_fcil.federation.sample import Sample
from secure_fcil.federation.scaling import standardiser
from secure_fcil.federation.shard import spent
from secure_fcil.methods.interface import State
from secure_fcil.models.backbones import HUB_PREFIX
from secure_fcil.reporting.formats import counted

_MAX_AUXILIARY_VALUES = 2**27
# Each auxiliary record costs a pass through the backbone.
_MAX_AUXILIARY_IF_PRETRAINED = 2000
_GALLERY, _GALLERY_PER_CLASS = 500, 50


@dataclass(frozen=True)
class Cast:
    """The records of one attack, in three disjoint parts. `spare` are the decoys' labels."""

    scorer: Scorer
    spare: Tensor
    prior: Prior


@dataclass(frozen=True)
class FinishedRun:
    """`clients` are those whose samples the attack may read."""

    experiment: Experiment
    store: Callable[[str], AbstractContextManager[ClientStore]]
    state_after: Callable[[int], State]
    clients: Sequence[str]
    given: Given
    sites: DeploymentConfig | None = None

    def __post_init__(self) -> None:
        for client in self.clients:
            check_client(self.experiment.program, client)

    @property
    def encrypted(self) -> bool:
        return self.experiment.program.config.privacy.encryption

    @property
    def public(self) -> bool:
        data = self.experiment.program.config.data
        return data.public or (data.train == "digits" and data.test is None and self.given.test is None)

    def specimens(self, client: str, exchanges: Sequence[int]) -> dict[int, State]:
        with self.store(client) as store:
            sample = Sample(self.experiment.program, store)
            return {index: found for index in exchanges if (found := sample.specimen(index))}

    def gaps(self, clients: Iterable[str], exchanges: Sequence[int]) -> str:
        """A sentence on these clients' releases that their samples lack, if there are any."""
        rounds, missing = self.experiment.program.rounds, 0
        for client in clients:
            with self.store(client) as store:
                missing += sum(client in rounds[i].contributors and not store.specimen(i) for i in exchanges)
        return f"{counted(missing, 'release')} did not fit in federation.attack_sample_bytes." * bool(missing)

    def spent(self, clients: Iterable[str]) -> tuple[float | None, float | None]:
        """The largest epsilon and dFIL of these clients, each None if one of them has it off."""
        found = []
        for client in clients:
            with self.store(client) as store:
                found.append(spent(self.experiment.program, client, store.database))
        epsilon, dfil = (None if None in each else max(each) for each in zip(*found, strict=True))
        return epsilon, dfil

    def hand(self, client: str) -> list[np.ndarray]:
        """The client's positions in the training data, by task."""
        return self.experiment.hands[self.experiment.program.clients.index(client)]

    def from_inputs(self, function: Function) -> Function:
        """`function` after the part of the backbone that the run computed ahead."""
        if (ahead := self.experiment.ahead) is None:
            return function
        module = ahead.module.to(self.experiment.program.context.device)
        return lambda x: function(module(x).flatten(1))

    @cached_property
    def _standardiser(self) -> Callable[[Tensor], Tensor] | None:
        return standardiser(self.state_after(0))

    def _read(self, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Positions run through the training data and then the test data."""
        dataset, device = self.experiment.dataset, self.experiment.program.context.device
        tested = positions >= len(dataset.train)
        parts: list[Records] = [dataset.train.subset(positions[~tested])]
        parts.append(dataset.test.subset(positions[tested] - len(dataset.train)))
        order = torch.from_numpy(np.argsort(np.argsort(tested, kind="stable")))
        read = (replace(part, transform=self._standardiser).read() for part in parts)
        x, labels = (torch.cat(both)[order].to(device) for both in zip(*read, strict=True))
        return x, labels

    def cast(self, victims: np.ndarray, members: np.ndarray, options: Options) -> Cast:
        """Decoys and auxiliary records are drawn from the run's other records: none of the `members`."""
        dataset, schema = self.experiment.dataset, self.experiment.dataset.schema
        labels = np.concatenate([dataset.train.labels, dataset.test.labels])
        others = torch.randperm(len(labels)).numpy()
        others = others[~np.isin(others, members)]
        alike = others[np.isin(labels[others], classes := np.unique(labels[victims]))]
        wanted = max(_GALLERY, _GALLERY_PER_CLASS * len(classes)) - len(victims)
        decoys = alike[: min(max(wanted, _GALLERY_PER_CLASS), len(alike) // 2)]
        if not len(decoys):
            raise DataError(
                "No other records of the victims' classes are left to compare with. Give more test data."
            )
        most = min(options.auxiliary, _MAX_AUXILIARY_VALUES // int(np.prod(schema.shape)))
        if self.experiment.backbone.name.startswith(HUB_PREFIX) and "auxiliary" not in options.given():
            most = min(most, _MAX_AUXILIARY_IF_PRETRAINED)
        others = others[~np.isin(others, decoys)]
        # Where there are too many, those of the victims' classes go first.
        chosen = np.sort(np.argsort(~np.isin(labels[others], classes), kind="stable")[:most])
        (x, _), (spare_x, spare) = self._read(victims), self._read(decoys)
        pixels = schema.kind == "image"
        prior = Prior.without(*self._read(others[chosen]), pixels, x)
        names = [
            name
            for column in schema.columns
            for name in (
                [column.name]
                if column.categories is None
                else (f"{column.name} = {c}" for c in column.categories)
            )
        ]
        return Cast(Scorer(x, spare_x, pixels, names), spare, prior)


@contextmanager
def finished_run(path: Path, client: str | None, given: Given) -> Iterator[FinishedRun]:
    with reopened(path, given, "attack") as (experiment, directory, _):
        clients = [client] if client else experiment.program.clients
        yield FinishedRun(
            experiment,
            lambda name: open_store(directory.store(name), directory.run),
            partial(state_after, experiment.program, directory),
            clients,
            given,
        )


def nothing_kept(what: str) -> DataError:
    return DataError(
        f"The clients' samples hold no {what}: there were none, or they did not fit in "
        "federation.attack_sample_bytes. Run again with more, or choose another client."
    )
