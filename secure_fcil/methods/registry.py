"""Finds a method by its name, and checks its settings."""

import inspect
from typing import Any

from secure_fcil.config import MethodConfig, Section
from secure_fcil.config_file import validated
from secure_fcil.errors import ConfigError, suggest
from secure_fcil.imports import load_object
from secure_fcil.methods.interface import Method

BUILT_IN = {
    "analytic": "secure_fcil.methods.analytic:Analytic",
    "fedavg": "secure_fcil.methods.fedavg:FedAvg",
    "fedprok": "secure_fcil.methods.fedprok:FedProK",
    "hr": "secure_fcil.methods.hr:HybridRehearsal",
    "pfedmxf": "secure_fcil.methods.pfedmxf.method:PFedMxF",
    "tagfed": "secure_fcil.methods.tagfed:TagFed",
}


def method_class(name: str) -> type[Method[Any]]:
    if name not in BUILT_IN and ":" not in name:
        raise ConfigError(
            f"method.name = {name!r} is not a method. {suggest(name, BUILT_IN)} "
            "Your own is 'package.module:Class'."
        )
    found = load_object(BUILT_IN.get(name, name), "method.name")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ConfigError(f"method.name = {name!r} must name a subclass of methods.interface.Method.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))
        raise ConfigError(f"method.name = {name!r} is incomplete. Define {missing}.")
    return found


def method_settings(config: MethodConfig) -> Section:
    return validated(method_class(config.name).Settings, config.model_extra or {}, within=("method",))


def describe_methods() -> list[dict[str, Any]]:
    return [_describe(name, method_class(name)) for name in BUILT_IN]


def _describe(name: str, method: type[Method[Any]]) -> dict[str, Any]:
    return {
        "name": name,
        "summary": method.summary,
        "protections": sorted(method.protections),
        "settings": method.Settings().model_dump(),
    }
