"""The sweep's picture: accuracy, reconstruction error and re-identification against the noise.

Series go by letter, since the names of settings are the user's text.
"""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from attacks.sweeps.summary import Series, Setting
from secure_fcil.reporting.plots import INK, styled
from secure_fcil.reporting.runs import COLOURS, letter

_LINES = (
    {"last_accuracy": ("all classes", "o-"), "task_aware_accuracy": ("task known", "s:")},
    {
        "best_mse": ("best attack", "o-"),
        "bound_unbiased": ("unbiased bound, 1/dFIL", "^--"),
        "bound_van_trees": ("van Trees bound, smoothed inputs", "v-."),
        "prior_mse": ("guessing the mean", ":"),
    },
    {"reidentified": ("best attack, 95% interval", "o-")},
)
_TITLES = ("Accuracy", "Squared error for each input value", "Victims re-identified")


def sweep_figure(all_series: Sequence[Series]) -> bytes:
    """A PNG. Settings are evenly spaced, so that no noise has a place too."""
    settings = [setting for series in all_series for setting in series.settings]
    keys = [key for key in ("epsilon", "dFIL") if any(each.noise[key] for each in settings)] or ["dFIL"]

    def tick(setting: Setting) -> str:
        return "\n".join(f"{value:g}" if (value := setting.noise[key]) else "off" for key in keys)

    ticks = list(dict.fromkeys(map(tick, settings)))
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels: list[Axes] = [figure.add_subplot(1, 3, number) for number in (1, 2, 3)]
    for number, series in enumerate(all_series):
        places = [ticks.index(tick(setting)) for setting in series.settings]
        prefix = f"{letter(number)}: " * (len(all_series) > 1)
        for axes, lines in zip(panels, _LINES, strict=True):
            for kind, (column, (label, style)) in enumerate(lines.items()):
                if not np.isnan(values := _means(series, column)).all():
                    colour = COLOURS[(number if prefix else kind) % len(COLOURS)]
                    named = prefix + label if not (kind and number) else None
                    axes.plot(places, values, style, color=colour, markersize=4, label=named)
        low, high = (_means(series, f"reidentified_{end}") for end in ("low", "high"))
        panels[2].fill_between(
            places, low, high, color=COLOURS[number % len(COLOURS)], alpha=0.2, linewidth=0
        )
    panels[2].axhline(settings[0].rows[0].attack.threshold, color=INK, linestyle=":", label="threshold")
    for axes, title in zip(panels, _TITLES, strict=True):
        styled(axes, f"{' and '.join(keys)} (more noise to the right)", "")
        axes.set_title(title, color=INK, loc="left")
        axes.set_xticks(range(len(ticks)), ticks)
        axes.legend(frameon=False, labelcolor=INK, fontsize=9)
    panels[1].set_yscale("log")
    for axes in panels[::2]:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def _means(series: Series, column: str) -> np.ndarray:
    return np.array([setting.mean(column) for setting in series.settings], dtype=float)
