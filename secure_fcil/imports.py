"""Finds the user's own code from a reference in their configuration. Never pass it text from a peer."""

import importlib

from secure_fcil.errors import ConfigError, suggest


def load_object(reference: str, what: str) -> object:
    """The object that "package.module:name" names. `what` is the setting, such as "model.backbone"."""
    setting = f"{what} = {reference!r}"
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), *name.split(".")]):
        raise ConfigError(
            f"{setting} does not name a Python object. Write it as 'package.module:name', not as a file path."
        )
    try:
        found: object = importlib.import_module(module_name)
    except Exception as error:
        # A missing dependency of the user's module raises the same class as a missing module does.
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"{setting}: there is no module {error.name!r}. "
                "Install its package, or add the folder that holds it to PYTHONPATH."
            ) from error
        raise ConfigError(
            f"{setting}: importing {module_name!r} raised {type(error).__name__}: {error}. "
            f"Run `python -c 'import {module_name}'` to see where."
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [candidate for candidate in dir(found) if not candidate.startswith("_")]
            fix = suggest(part, public) if public else "Define it there."
            raise ConfigError(f"{setting}: {module_name!r} has no {name!r}. {fix}")
        found = getattr(found, part)
    return found
