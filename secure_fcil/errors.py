"""The errors that users see. Each message gives the value, the reason and the fix, and no private data."""

from collections.abc import Iterable
from difflib import get_close_matches


class SecureFcilError(Exception):
    """A problem that the user can fix. The command line prints it and exits with status 2."""


class ConfigError(SecureFcilError):
    """The configuration is wrong, or its parts do not fit together."""


class DataError(SecureFcilError):
    """A data source is unreadable, empty or ambiguous."""


class PrivacyError(SecureFcilError):
    """Going on would break a privacy guarantee."""


class UploadError(SecureFcilError):
    """An upload, a total or a stored state failed a check."""


class FederationError(SecureFcilError):
    """The server or a client cannot be reached, is not admitted or has stopped."""


class UnavailableError(FederationError):
    """The same call may succeed later, so a deployed client waits and tries again."""


def suggest(value: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or lists the choices if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if near := get_close_matches(value.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[near[0]]!r}?"
    names = [repr(choice) for choice in by_folded.values()]
    return f"Choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
