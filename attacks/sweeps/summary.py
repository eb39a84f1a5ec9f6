"""A sweep's rows, their means over seeds, and the least noise that resisted."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from attacks.sweeps.cells import Cell
from attacks.verdicts import ORDER, worst
from secure_fcil.reporting.attack_result import AttackResult, Verdict
from secure_fcil.reporting.formats import percent
from secure_fcil.reporting.result import Result


@dataclass(frozen=True)
class Row:
    cell: Cell
    result: Result
    attack: AttackResult

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The columns of sweep.csv."""
        privacy, result, attack = self.cell.config.privacy, self.result, self.attack
        interval = worst(attack.findings).most_identifying.reidentified
        return {
            "dfil": privacy.dfil or "off",
            "epsilon": privacy.epsilon or "off",
            **self.cell.others,
            "seed": self.cell.config.seed,
            **result.model_dump(include={"last_accuracy", "task_aware_accuracy", "dfil_spent"}),
            **attack.model_dump(include={"best_mse", "prior_mse", "bound_unbiased", "bound_van_trees"}),
            "reidentified": attack.reidentified,
            "reidentified_low": interval.low,
            "reidentified_high": interval.high,
            "verdict": attack.verdict,
            "target": attack.target,
            "folder": f"cells/{self.cell.name}",
        }


@dataclass(frozen=True)
class Setting:
    """The rows of one setting, one for each seed."""

    rows: Sequence[Row]

    @property
    def noise(self) -> dict[str, float | None]:
        privacy = self.rows[0].cell.config.privacy
        return {"epsilon": privacy.epsilon, "dFIL": privacy.dfil}

    @property
    def name(self) -> str:
        return " and ".join(f"{key} {value:g}" for key, value in self.noise.items() if value) or "no noise"

    @property
    def verdict(self) -> Verdict:
        return max((row.attack.verdict for row in self.rows), key=ORDER.index)

    def mean(self, column: str) -> float | None:
        values = [row.figures[column] for row in self.rows]
        return None if None in values else fmean(values)


@dataclass(frozen=True)
class Series:
    """The settings that differ in their noise alone, from the least noise to the most."""

    name: str
    settings: Sequence[Setting]

    @property
    def least_noise(self) -> Setting | None:
        """The first that resisted with every seed, as did none with more noise leak."""
        leaks = [place for place, setting in enumerate(self.settings) if setting.verdict == "leaks"]
        rest = self.settings[max(leaks, default=-1) + 1 :]
        return next((setting for setting in rest if setting.verdict == "resisted"), None)

    @property
    def conclusion(self) -> str:
        first, chosen = self.settings[0], self.least_noise
        goal = f"kept the best attack under {percent(first.rows[0].attack.threshold)} re-identification"
        if chosen is None:
            return f"No setting clearly {goal}."
        before, after = (setting.mean("last_accuracy") or 0.0 for setting in (first, chosen))
        text = f"The least noise that {goal} is {chosen.name}. Its last accuracy is {percent(after)}"
        if chosen is first:
            return f"{text}. It is also the least noise that was tried."
        cost = f"{100 * (before - after):z.1f}"
        return f"{text}, against {percent(before)} with {first.name}: a cost of {cost} points."


@dataclass(frozen=True)
class SweepResult:
    """`folder` holds sweep.csv, sweep.tex, sweep.png and report.html."""

    folder: Path
    rows: Sequence[Row]

    @cached_property
    def series(self) -> list[Series]:
        groups: dict[str, dict[tuple[float, ...], list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in self.rows:
            name = ", ".join(f"{key} = {value}" for key, value in row.cell.others.items())
            groups[name][tuple(value or math.inf for value in Setting([row]).noise.values())].append(row)
        return [
            Series(name, [Setting(rows[noise]) for noise in sorted(rows, reverse=True)])
            for name, rows in groups.items()
        ]
