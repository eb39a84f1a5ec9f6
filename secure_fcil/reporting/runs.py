"""The runs in a report: what to call each, and where they agree or differ."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from secure_fcil.reporting.attack_result import AttackResult
from secure_fcil.reporting.result import Result

COLOURS = ("#0b62b4", "#c8500a", "#0a8060", "#a8408f", "#8a6d00", "#4b5565", "#6941c6", "#c01048")


@dataclass(frozen=True)
class Run:
    name: str
    letter: str
    colour: str
    result: Result
    attacks: Sequence[AttackResult] = ()


def load_runs(directories: Sequence[Path], *, show_records: bool = False) -> list[Run]:
    names = _short_names([directory.resolve() for directory in directories])
    return [
        Run(
            name,
            letter(index),
            COLOURS[index % len(COLOURS)],
            Result.load(directory),
            AttackResult.load_all(directory, show_records=show_records),
        )
        for index, (name, directory) in enumerate(zip(names, directories, strict=True))
    ]


def grouped[Value](runs: Sequence[Run], read: Callable[[Result], Value]) -> list[tuple[Value, list[Run]]]:
    """Each distinct value with the runs that have it, so that the page says a shared thing once."""
    groups: list[tuple[Value, list[Run]]] = []
    for run in runs:
        value = read(run.result)
        members = next((members for other, members in groups if other == value), None)
        if members is None:
            groups.append((value, [run]))
        else:
            members.append(run)
    return groups


def differences(runs: Sequence[Run]) -> list[str]:
    """What keeps the accuracies of these runs from being compared."""
    parts: dict[str, Callable[[Result], object]] = {
        "data settings": lambda result: result.config.get("data"),
        "tasks": lambda result: [sorted(task) for task in result.tasks],
    }
    return [name for name, read in parts.items() if len(grouped(runs, read)) > 1]


def settings(tables: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Each dotted key with its value in every table, or "" where a table lacks it."""
    flat = [dict(_flatten(table)) for table in tables]
    keys = dict.fromkeys(key for table in flat for key in table)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    ordered = sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
    return {key: [table.get(key, "") for table in flat] for key in ordered}


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest trailing folders that tell the runs apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [Path(*path.parts[-depth:]).as_posix() for path in paths]


def letter(index: int) -> str:
    rounds, place = divmod(index, 26)
    return f"{chr(ord('A') + place)}{rounds or ''}"
