"""The report's charts, as SVG data URIs.

They hold no text of the user's: runs go by letter and tasks by number, and the page spells out the names.
Matplotlib would read `$...$` as mathematics and lacks the glyphs of many scripts.
"""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from secure_fcil.reporting.metrics import continual_utility
from secure_fcil.reporting.result import Result
from secure_fcil.reporting.runs import Run

MARKERS = "osD^vPX"
MOST_MARKED_STEPS = 20
MOST_TASKS_IN_LEGEND = 10
INK, RULE = "#475467", "#e4e7ec"
# Without viridis's yellow end, which is hard to see on white.
TASK_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 256)))


def accuracy_chart(runs: Sequence[Run]) -> str:
    figure, axes = _step_chart(max(len(run.result.tasks) for run in runs))
    for index, run in enumerate(runs):
        curve = run.result.accuracy_curve
        _line(axes, range(1, len(curve) + 1), curve, run.letter, run.colour, index)
    if len(runs) > 1:
        _legend(figure, "Run", len(runs))
    return _data_uri(figure)


def task_chart(result: Result) -> str:
    steps = len(result.tasks)
    figure, axes = _step_chart(steps)
    colours = ScalarMappable(Normalize(1, max(steps, 2)), TASK_COLOURS)
    for task, colour in enumerate(colours.to_rgba(np.arange(1, steps + 1))):
        curve = [row[task] for row in result.accuracy_matrix[task:]]
        line = _line(axes, range(task + 1, steps + 1), curve, str(task + 1), colour, task)
        if steps > MOST_TASKS_IN_LEGEND:
            line.set(linewidth=0.9, marker="o", markersize=3, markevery=[0])
    if steps <= MOST_TASKS_IN_LEGEND:
        _legend(figure, "Task", steps)
    else:
        bar = figure.colorbar(colours, ax=axes, aspect=30, ticks=MaxNLocator(integer=True))
        bar.set_label("Task", color=INK)
        bar.ax.tick_params(colors=INK, length=0)
        bar.ax.spines[:].set_visible(False)
    return _data_uri(figure)


def utility_chart(runs: Sequence[Run]) -> str:
    figure, axes = _chart("λ, the weight on old classes", "Continual utility")
    weights = [0, 0.25, 0.5, 0.75, 1]
    for index, run in enumerate(runs):
        result = run.result
        curve = [continual_utility(result.stability_curve, result.plasticity_curve, each) for each in weights]
        _line(axes, weights, curve, run.letter, run.colour, index)
    axes.set_xticks(weights)
    if len(runs) > 1:
        _legend(figure, "Run", len(runs))
    return _data_uri(figure)


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 3.6))
    # Fixed margins: a layout engine draws each figure twice.
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.14, top=0.96)
    axes = figure.add_subplot()
    styled(axes, x_label, y_label)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, axes


def styled(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set_xlabel(x_label, color=INK)
    axes.set_ylabel(y_label, color=INK)
    axes.grid(axis="y", color=RULE)
    axes.tick_params(colors=INK, length=0, pad=6)
    axes.spines[:].set_visible(False)


def _step_chart(steps: int) -> tuple[Figure, Axes]:
    figure, axes = _chart("After task", "Accuracy")
    axes.set_xlim(0.6, steps + 0.4)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return figure, axes


def _line(
    axes: Axes, x: Sequence[float], y: Sequence[float | None], label: str, colour: object, index: int
) -> Line2D:
    size = 5 if len(x) <= MOST_MARKED_STEPS else 2
    values, marker = np.array(y, dtype=float), MARKERS[index % len(MARKERS)]
    return axes.plot(x, values, label=label, color=colour, marker=marker, markersize=size, clip_on=False)[0]


def _legend(figure: Figure, title: str, entries: int) -> None:
    figure.subplots_adjust(right=0.87)
    size = 9 if entries <= 14 else 5
    legend = figure.legend(loc="upper right", title=title, frameon=False, labelcolor=INK, fontsize=size)
    legend.get_title().set_color(INK)


def _data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return embedded(buffer.getvalue(), "svg+xml")


def embedded(image: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
