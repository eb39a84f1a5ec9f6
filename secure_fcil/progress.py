"""How a run tells its caller where it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn


class Display:
    """Progress bars and lines on standard error, or nothing. Text is never read as markup."""

    def __init__(self, bars: Progress | None = None) -> None:
        self._bars = bars
        self._stages: dict[str, TaskID] = {}

    def say(self, text: str) -> None:
        if self._bars:
            self._bars.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        if self._bars:
            if stage not in self._stages:
                self._stages[stage] = self._bars.add_task(stage, total=total, detail="")
            self._bars.update(self._stages[stage], completed=done, detail=detail)


@contextmanager
def display(shown: bool) -> Iterator[Display]:
    if not shown:
        yield Display()
        return
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bars:
        yield Display(bars)
