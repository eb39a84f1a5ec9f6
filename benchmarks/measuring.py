"""The time and memory of a command, with all the processes that it starts."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def command(*arguments: object, status: int = 0, watch_memory: bool = False) -> Cost:
    """Run `secure-fcil`. Memory is the peak of the summed proportional set sizes, sampled every 1.5 s."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, "-m", "secure_fcil", *map(str, arguments)], stdout=log, stderr=log
        )
        while watch_memory and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
                process.wait(1.5)
        if process.wait() != status:
            log.seek(0)
            sys.exit(f"secure-fcil {' '.join(map(str, arguments))} failed:\n{log.read()}")
    return Cost(time.perf_counter() - start, peak / 1e9)


def options(settings: list[str]) -> list[str]:
    return [part for setting in settings for part in ("--set", setting)]


def table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table_head(*cells: str) -> None:
    table_row(*cells)
    print("|---" * len(cells) + "|")
