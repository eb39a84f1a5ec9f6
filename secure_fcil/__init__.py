"""Private federated class-incremental learning."""

import importlib
from typing import TYPE_CHECKING, Any

from secure_fcil.errors import SecureFcilError

if TYPE_CHECKING:
    from secure_fcil.api import demo, list_methods, plan, report, run

__all__ = ["SecureFcilError", "demo", "list_methods", "plan", "report", "run"]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and the server process start without the rest.
    if name in __all__:
        return getattr(importlib.import_module("secure_fcil.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
