"""A one-machine run before it starts: the data, its split among the clients, and the public program."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from secure_fcil.config import Config, MethodConfig
from secure_fcil.data.draws import fingerprints, own_places
from secure_fcil.data.records import Records
from secure_fcil.data.scenario import build_curriculum, deal
from secure_fcil.data.sources import Dataset, load_data
from secure_fcil.errors import ConfigError
from secure_fcil.federation.program import Program
from secure_fcil.federation.rehearsal import rehearse
from secure_fcil.federation.shard import Shard
from secure_fcil.methods.interface import Context
from secure_fcil.methods.registry import method_class, method_settings
from secure_fcil.models.backbones import Backbone, build_backbone, made_up_inputs, resolve_device
from secure_fcil.models.features import extract_features
from secure_fcil.models.pretrained import make_smooth
from secure_fcil.privacy.dpsgd.preflight import check_frozen
from secure_fcil.progress import Display
from secure_fcil.transport.codec import to_blocks


@dataclass(frozen=True)
class Experiment:
    """`backbone` is the configured one, and `ahead` the part of it that is run once, before the rounds."""

    dataset: Dataset
    backbone: Backbone
    ahead: Backbone | None
    program: Program
    notes: tuple[str, ...]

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
        counts = ["record counts"] if self.program.config.privacy.public_counts else []
        return [*self.dataset.inferred, *counts]

    def digests(self) -> dict[str, str]:
        """What a resumed run must share with its start, beside the configuration."""
        data = hashlib.sha256(repr(self.dataset.schema).encode())
        for records in (self.dataset.train, self.dataset.test):
            for part in records.split():
                data.update(np.ascontiguousarray(part.stored()).data)
                data.update(part.labels.tobytes())
        weights = hashlib.sha256(b"".join(to_blocks(self.backbone.module.state_dict())))
        return {"data": data.hexdigest(), "initial model": weights.hexdigest()}

    def inputs(self, records: Records, what: str, shown: Display) -> Records:
        """The records as the program's backbone takes them."""
        if self.ahead is None:
            return records
        report = partial(shown.advance, f"Features of the {what} data")
        return extract_features(self.ahead, records, self.program.context.device, report)

    def shards(self, shown: Display) -> list[Shard]:
        held = [np.unique(np.concatenate(hand)) for hand in self.hands]
        if (most := max(map(len, held))) > self.program.context.max_records:
            raise ConfigError(
                f"A client holds {most:,} records, more than federation.max_records = "
                f"{self.program.context.max_records:,}, which sets the range of its sums. Raise it."
            )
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
    method_type, settings = method_class(config.method.name), method_settings(config.method)
    device = resolve_device(config.device)
    private = config.privacy.epsilon is not None
    dataset = load_data(config.data, seed=config.seed, train=train, test=test, private=private)
    schema = dataset.schema
    curriculum = build_curriculum(schema.classes, config.tasks, config.split, config.seed)

    frozen = config.model.frozen or not method_type.trains_backbone
    model_config = config.model.model_copy(update={"frozen": frozen})
    backbone = build_backbone(model_config, schema, seed=config.seed, module=model)
    if private and backbone.frozen:
        check_frozen(backbone.module, made_up_inputs(schema.shape, 4), f"the backbone {backbone.name}")
    notes = []
    if frozen != config.model.frozen and backbone.name in ("mlp", "cnn", "resnet18"):
        notes.append(f"{config.method.name} trains no backbone, so {backbone.name} keeps its random weights.")
    if config.privacy.uses_dfil:
        make_smooth(backbone.module, schema.shape)
    # A table's inputs are known only once its columns are standardised, and dFIL differentiates the backbone.
    whole = schema.kind == "table" or config.privacy.uses_dfil
    ahead, rest = (None if whole else method_type.divide(settings, backbone, schema)) or (None, backbone)
    context = Context(
        schema=schema,
        curriculum=curriculum,
        backbone=rest,
        input_shape=(ahead.features,) if ahead else schema.shape,
        clients=config.split.clients,
        encrypted=config.privacy.encryption,
        private=private,
        max_records=config.federation.max_records,
        seed=config.seed,
        device=device,
    )
    method = method_type(settings, context)
    resolved = MethodConfig(name=config.method.name, **method.settings.model_dump())
    program = Program(config.model_copy(update={"method": resolved}), method)
    if config.privacy.encryption != program.config.privacy.encryption:
        notes.append(f"{config.method.name} uploads no sums, so nothing is encrypted beyond TLS.")
    if program.budget:
        rehearse(program)
    return Experiment(dataset, backbone, ahead, program, tuple(notes))
