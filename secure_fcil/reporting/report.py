"""One HTML file about one or more runs. It has no scripts and loads nothing."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from secure_fcil.errors import ConfigError
from secure_fcil.reporting import formats, metrics, plots
from secure_fcil.reporting.runs import Run, differences, grouped, letter, load_runs, settings
from secure_fcil.reporting.stored import write_file

FILE_NAME = "report.html"


def write_report(directories: Sequence[Path], out: Path | None = None, *, show_records: bool = False) -> Path:
    """Report on the runs in `directories`. `out` is a file or a folder: by default, the first run's."""
    if not directories:
        raise ConfigError("There is no run to report on. Give at least one folder that holds a result.json.")
    folders = [Path(directory) for directory in directories]
    page = _render(load_runs(folders, show_records=show_records))
    path = folders[0] if out is None else Path(out)
    return write_file(path / FILE_NAME if path.is_dir() else path, page)


def environment(*packages: str) -> Environment:
    """For the templates here, and for those of `packages` that build on them."""
    found = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "secure_fcil.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    names = ("percent", "spent", "size", "duration", "counted", "rate", "figure", "interval")
    found.filters.update(
        {name: getattr(formats, name) for name in names}, mean=metrics.mean, png=plots.embedded, letter=letter
    )
    return found


def _render(runs: Sequence[Run]) -> str:
    pages = environment()
    pages.globals.update(
        runs=runs,
        several=len(runs) > 1,
        differences=differences(runs),
        plots=plots,
        grouped_by=lambda *fields: grouped(runs, attrgetter(*fields)),
        settings_in=lambda field: settings([getattr(run.result, field) for run in runs]),
    )
    return pages.get_template("report.html.j2").render()
