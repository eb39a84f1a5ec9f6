"""Finds a method by its name, and checks its settings."""

import inspect
from typing import TYPE_CHECKING, Any

from secure_fcil.config import MethodConfig, Section
from secure_fcil.config_file import validated
from secure_fcil.errors import ConfigError, suggest
from secure_fcil.imports import load_object
from secure_fcil.methods.settings import analytic, baselines, hr, pfedmxf, tagfed, training

if TYPE_CHECKING:
    from secure_fcil.methods.interface import Method

BUILT_IN: dict[str, tuple[str, type[Section]]] = {
    "analytic": ("analytic:Analytic", analytic.AnalyticSettings),
    "fedavg": ("fedavg:FedAvg", training.TrainingSettings),
    "fedprok": ("fedprok:FedProK", training.FedProKSettings),
    "hr": ("hr:HybridRehearsal", hr.HrSettings),
    "pfedmxf": ("pfedmxf.method:PFedMxF", pfedmxf.PFedMxFSettings),
    "tagfed": ("tagfed:TagFed", tagfed.TagFedSettings),
    "fedprox": ("baselines.fedprox:FedProx", baselines.FedProxSettings),
    "fednova": ("baselines.fednova:FedNova", training.TrainingSettings),
    "joint": ("baselines.joint:Joint", training.TrainingSettings),
    "fedewc": ("baselines.fedewc:FedEwc", baselines.EwcSettings),
    "fedlwf": ("baselines.fedlwf:FedLwf", baselines.LwfSettings),
    "fedicarl": ("baselines.fedicarl:FedIcarl", baselines.IcarlSettings),
    "packnet": ("baselines.packnet:PackNet", baselines.PackNetSettings),
    "glfc": ("baselines.glfc:Glfc", baselines.GlfcSettings),
    "lga": ("baselines.lga:Lga", baselines.LgaSettings),
    "target": ("baselines.target:Target", baselines.TargetSettings),
    "fedspace": ("baselines.fedspace:FedSpace", baselines.FedSpaceSettings),
    "fedweit": ("baselines.fedweit:FedWeit", baselines.FedWeitSettings),
    "fedknow": ("baselines.fedknow:FedKnow", baselines.FedKnowSettings),
    "l2p": ("baselines.l2p:L2p", baselines.L2pSettings),
    "pilora": ("baselines.pilora:PiLora", baselines.PiLoraSettings),
    "inflora": ("baselines.inflora:InfLora", baselines.InfLoraSettings),
    "remind": ("baselines.remind:Remind", baselines.RemindSettings),
    "remind-plus": ("baselines.remind_plus:RemindPlus", baselines.RemindPlusSettings),
    "ictrl": ("baselines.ictrl:Ictrl", baselines.IctrlSettings),
}
"""Each method's class, within this package, and its `Settings`."""
PROTECTIONS = ("encryption", "dp", "dfil")


def method_class(name: str) -> type[Method[Any]]:
    if name not in BUILT_IN and ":" not in name:
        raise ConfigError(
            f"method.name = {name!r} is not a method. {suggest(name, BUILT_IN)} "
            "Your own is 'package.module:Class'."
        )
    from secure_fcil.methods.interface import Method

    found = load_object(f"{__package__}.{BUILT_IN[name][0]}" if name in BUILT_IN else name, "method.name")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ConfigError(f"method.name = {name!r} must name a subclass of methods.interface.Method.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"method.name = {name!r} is incomplete. Define {missing}.")
    return found


def method_settings(config: MethodConfig) -> Section:
    kind = BUILT_IN[config.name][1] if config.name in BUILT_IN else method_class(config.name).Settings
    return validated(kind, config.model_extra or {}, within=("method",))


def describe_methods() -> list[dict[str, Any]]:
    return [_describe(name, method_class(name)) for name in BUILT_IN]


def _describe(name: str, method: type[Method[Any]]) -> dict[str, Any]:
    return {
        "name": name,
        "summary": method.summary,
        "protections": sorted(method.protections),
        "refused": {each: method.refusal(each) for each in PROTECTIONS if each not in method.protections},
        "settings": method.Settings().model_dump(),
    }
