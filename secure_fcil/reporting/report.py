"""One HTML file about one or more runs. It has no scripts and loads nothing."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from secure_fcil.errors import ConfigError, DataError
from secure_fcil.files import write_atomically
from secure_fcil.reporting import formats, metrics, plots
from secure_fcil.reporting.runs import Run, differences, grouped, load_runs, settings

FILE_NAME = "report.html"


def write_report(directories: Sequence[Path], out: Path | None = None) -> Path:
    """Report on the runs in `directories`. `out` is a file or a folder: by default, the first run's."""
    if not directories:
        raise ConfigError("There is no run to report on. Give at least one folder that holds a result.json.")
    folders = [Path(directory) for directory in directories]
    page = _render(load_runs(folders))
    path = folders[0] if out is None else Path(out)
    if path.is_dir():
        path /= FILE_NAME
    try:
        # A folder's name need not be valid Unicode.
        write_atomically(path, [page.encode(errors="replace")])
    except OSError as error:
        raise DataError(
            f"{path} cannot be written: {error.strerror}. Choose a place that you can write to."
        ) from error
    return path


def _render(runs: Sequence[Run]) -> str:
    environment = Environment(
        loader=PackageLoader("secure_fcil.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=formats.percent,
        spent=formats.spent,
        size=formats.size,
        duration=formats.duration,
        counted=formats.counted,
        mean=metrics.mean,
    )
    environment.globals.update(
        runs=runs,
        several=len(runs) > 1,
        differences=differences(runs),
        plots=plots,
        grouped_by=lambda *fields: grouped(runs, attrgetter(*fields)),
        settings_in=lambda field: settings([getattr(run.result, field) for run in runs]),
    )
    return environment.get_template("report.html.j2").render()
