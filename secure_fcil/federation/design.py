"""From a configuration and the public schema to the backbone, the method and the program."""

from dataclasses import dataclass
from functools import partial

from torch import nn

from secure_fcil.config import Config, DeploymentConfig, MethodConfig, SplitConfig
from secure_fcil.data.records import Records
from secure_fcil.data.scenario import build_curriculum
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError
from secure_fcil.federation.program import Program
from secure_fcil.federation.rehearsal import rehearse
from secure_fcil.methods.interface import Context
from secure_fcil.methods.registry import method_class, method_settings
from secure_fcil.models.backbones import Backbone, build_backbone, made_up_inputs, resolve_device
from secure_fcil.models.features import extract_features
from secure_fcil.models.pretrained import make_smooth
from secure_fcil.privacy.dpsgd.preflight import check_frozen
from secure_fcil.progress import Display


@dataclass(frozen=True)
class Design:
    """`backbone` is the configured one, and `ahead` the part of it that is run once, before the rounds."""

    backbone: Backbone
    ahead: Backbone | None
    program: Program
    notes: tuple[str, ...]

    @property
    def public(self) -> list[str]:
        """What is sent exactly, and so is not covered by DP."""
        return ["record counts"] if self.program.config.privacy.public_counts else []

    def inputs(self, records: Records, what: str, shown: Display) -> Records:
        """The records as the program's backbone takes them."""
        if self.ahead is None:
            return records
        report = partial(shown.advance, f"Features of the {what} data")
        return extract_features(self.ahead, records, self.program.context.device, report)

    def check_records(self, count: int) -> None:
        if count > self.program.context.max_records:
            raise ConfigError(
                f"A client holds {count:,} records, more than federation.max_records = "
                f"{self.program.context.max_records:,}, which sets the range of its sums. Raise it."
            )


def design(
    config: Config, schema: Schema, model: nn.Module | None = None, sites: DeploymentConfig | None = None
) -> Design:
    """For a run on one machine or, given `sites`, for a deployment. It reads no record."""
    method_type, settings = method_class(config.method.name), method_settings(config.method)
    device, private = resolve_device(config.device), config.privacy.epsilon is not None
    split = SplitConfig(clients=sites.max_clients, scheme="iid") if sites else config.split
    curriculum = build_curriculum(schema.classes, config.tasks, split, config.seed)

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
        clients=split.clients,
        planned_classes=sites.planned_classes if sites else len(schema.classes),
        planned_tasks=sites.planned_tasks if sites else len(curriculum.tasks),
        encrypted=config.privacy.encryption,
        private=private,
        max_records=config.federation.max_records,
        seed=config.seed,
        device=device,
    )
    method = method_type(settings, context)
    resolved = MethodConfig(name=config.method.name, **method.settings.model_dump())
    program = Program(
        config.model_copy(update={"method": resolved}), method, sites.clients if sites else None
    )
    if config.privacy.encryption != program.config.privacy.encryption:
        notes.append(f"{config.method.name} uploads no sums, so nothing is encrypted beyond TLS.")
    if program.budget:
        rehearse(program)
    return Design(backbone, ahead, program, tuple(notes))
