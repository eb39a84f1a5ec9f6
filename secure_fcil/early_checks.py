"""The mistakes that are refused before torch is imported, which takes seconds."""

from contextlib import suppress
from pathlib import Path

from secure_fcil.config import Config
from secure_fcil.config_file import IN_MEMORY, is_path
from secure_fcil.files import check_exists
from secure_fcil.methods.registry import method_settings


def check_early(config: Config, *, given_test: bool) -> None:
    method_settings(config.method)
    data = config.data
    for source in (data.train, None if given_test or data.validate_on_holdout else data.test):
        if source != IN_MEMORY and is_path(source):
            # The reader explains a path that cannot be looked at.
            with suppress(OSError):
                check_exists(Path(str(source)))
