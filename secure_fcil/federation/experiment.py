"""A one-machine run before it starts: the data, its split among the clients, and the public program."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from secure_fcil.config import Config
from secure_fcil.data.draws import fingerprints, own_places
from secure_fcil.data.scenario import deal
from secure_fcil.data.sources import Dataset, load_data
from secure_fcil.federation.design import Design, design
from secure_fcil.federation.shard import Shard
from secure_fcil.methods.registry import method_settings
from secure_fcil.models.backbones import resolve_device
from secure_fcil.progress import Display
from secure_fcil.transport.codec import to_blocks


@dataclass(frozen=True)
class Experiment(Design):
    dataset: Dataset

    @cached_property
    def _fingerprints(self) -> list[bytes]:
        charged = self.program.context.private or self.program.config.privacy.uses_dfil
        return fingerprints(self.dataset.train, self.dataset.schema.classes) if charged else []

    @cached_property
    def hands(self) -> list[list[np.ndarray]]:
        """Positions in the training data, by client and then by task."""
        config = self.program.config
        labels, classes = self.dataset.train.labels, self.dataset.schema.classes
        places = own_places(self._fingerprints, "split", config.seed) if self.program.budget else None
        return deal(labels, classes, config.tasks, config.split, config.seed, places)

    @property
    def public(self) -> list[str]:
        """What was read off the data, or is sent exactly, and so is not covered by DP."""
        return [*self.dataset.inferred, *super().public]

    def digests(self) -> dict[str, str]:
        """What a resumed run must share with its start, beside the configuration."""
        data = hashlib.sha256(repr(self.dataset.schema).encode())
        for records in (self.dataset.train, self.dataset.test):
            for part in records.split():
                data.update(np.ascontiguousarray(part.stored()).data)
                data.update(part.labels.tobytes())
        weights = hashlib.sha256(b"".join(to_blocks(self.backbone.module.state_dict())))
        return {"data": data.hexdigest(), "initial model": weights.hexdigest()}

    def shards(self, shown: Display) -> list[Shard]:
        held = [np.unique(np.concatenate(hand)) for hand in self.hands]
        self.check_records(max(map(len, held)))
        # Classes that are in no task need no features.
        used = np.unique(np.concatenate(held))
        inputs = self.inputs(self.dataset.train.subset(used), "training", shown)
        return [
            Shard(
                inputs.subset(np.searchsorted(used, own)),
                [np.searchsorted(own, task) for task in hand],
                [self._fingerprints[position] for position in own] if self._fingerprints else [],
            )
            for own, hand in zip(held, self.hands, strict=True)
        ]


def prepare(
    config: Config, *, model: nn.Module | None = None, train: object = None, test: object = None
) -> Experiment:
    """Check everything that can be checked before round one. No features are extracted yet."""
    method_settings(config.method)
    resolve_device(config.device)
    private = config.privacy.epsilon is not None
    dataset = load_data(config.data, seed=config.seed, train=train, test=test, private=private)
    return Experiment(**vars(design(config, dataset.schema, model)), dataset=dataset)
