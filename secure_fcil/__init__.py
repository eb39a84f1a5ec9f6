"""Private federated class-incremental learning."""

import importlib
from typing import TYPE_CHECKING, Any

from secure_fcil.errors import SecureFcilError

if TYPE_CHECKING:
    from attacks.api import attack, attack_encoder, sweep
    from secure_fcil.api import demo, export, list_methods, plan, predict, report, run

__all__ = [
    "SecureFcilError",
    "attack",
    "attack_encoder",
    "demo",
    "export",
    "list_methods",
    "plan",
    "predict",
    "report",
    "run",
    "sweep",
]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and the server process start without the rest.
    if name in __all__:
        package = "attacks" if name in ("attack", "attack_encoder", "sweep") else __name__
        return getattr(importlib.import_module(f"{package}.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
