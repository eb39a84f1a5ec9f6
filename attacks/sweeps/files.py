"""A sweep's files: the table as CSV and as LaTeX, the picture and the report."""

import csv
import io
from collections.abc import Iterator

from attacks.sweeps.plots import sweep_figure
from attacks.sweeps.summary import SweepResult
from secure_fcil.reporting.formats import csv_cell, figure, percent
from secure_fcil.reporting.report import FILE_NAME, environment
from secure_fcil.reporting.stored import write_file

HEADINGS = (
    "Setting",
    "Accuracy",
    "Task-aware",
    "Best MSE",
    "1/dFIL",
    "Mean guess",
    "Re-identified",
    "Verdict",
)

_LATEX = {ord(sign): rf"\{sign}" for sign in "&%$#_{}"} | {
    ord(sign): rf"\text{name}{{}}"
    for sign, name in zip(
        "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
    )
}


def write_files(sweep: SweepResult) -> None:
    picture = sweep_figure(sweep.series)
    page = environment("attacks.sweeps").get_template("sweep.html.j2")
    write_file(sweep.folder / "sweep.csv", _csv(sweep))
    write_file(sweep.folder / "sweep.tex", _latex(sweep))
    write_file(sweep.folder / "sweep.png", picture)
    write_file(
        sweep.folder / FILE_NAME,
        page.render(sweep=sweep, picture=picture, headings=HEADINGS, table=table(sweep)),
    )


def table(sweep: SweepResult) -> Iterator[list[str]]:
    """Means over the seeds, under `HEADINGS`. The verdict is the worst seed's."""
    for series in sweep.series:
        for setting in series.settings:
            yield [
                ", ".join(filter(None, (setting.name, series.name))),
                *(percent(setting.mean(column)) for column in ("last_accuracy", "task_aware_accuracy")),
                *(figure(setting.mean(column)) for column in ("best_mse", "bound_unbiased", "prior_mse")),
                percent(setting.mean("reidentified")),
                setting.verdict,
            ]


def _csv(sweep: SweepResult) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(csv_cell, sweep.rows[0].figures))
    writer.writerows(map(csv_cell, row.figures.values()) for row in sweep.rows)
    return text.getvalue()


def _latex(sweep: SweepResult) -> str:
    head, *body = (
        " & ".join(" ".join(cell.split()).translate(_LATEX) for cell in row) + r" \\"
        for row in (HEADINGS, *table(sweep))
    )
    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(HEADINGS) - 2)}l}}",
        r"\hline",
        head,
        r"\hline",
        *body,
        r"\hline",
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])
