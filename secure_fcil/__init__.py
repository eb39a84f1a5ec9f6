"""Private federated class-incremental learning."""

import importlib
from typing import TYPE_CHECKING, Any

from secure_fcil.errors import SecureFcilError

if TYPE_CHECKING:
    from attacks.api import attack, attack_encoder, sweep
    from secure_fcil.api import demo, export, list_methods, plan, predict, report, run
    from secure_fcil.deployment.api import (
        add_client,
        add_task,
        client,
        doctor,
        init,
        keygen,
        provision,
        request,
        revoke,
        server,
        status,
    )

__all__ = [
    "SecureFcilError",
    "add_client",
    "add_task",
    "attack",
    "attack_encoder",
    "client",
    "demo",
    "doctor",
    "export",
    "init",
    "keygen",
    "list_methods",
    "plan",
    "predict",
    "provision",
    "report",
    "request",
    "revoke",
    "run",
    "server",
    "status",
    "sweep",
]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and the server process start without the rest.
    if name in __all__:
        packages = (__name__, f"{__name__}.deployment", "attacks")
        modules = (importlib.import_module(f"{package}.api") for package in packages)
        return next(getattr(module, name) for module in modules if hasattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
