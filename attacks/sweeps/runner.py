"""Trains and attacks the cells, side by side. A cell's own folder is all that is needed to resume it."""

import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

import secure_fcil
from attacks.options import Options
from attacks.runs import attack_run, chosen_target
from attacks.sweeps.cells import Cell
from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, SecureFcilError
from secure_fcil.federation.compute import cores, thread_share
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.processes import Events, workers
from secure_fcil.federation.reopening import Given
from secure_fcil.federation.run_directory import MANIFEST, open_run
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import AttackResult, Target
from secure_fcil.reporting.result import Result

_POLL_SECONDS = 0.25

Outcome = tuple[Result, AttackResult]


@dataclass(frozen=True)
class _Work:
    cells: Sequence[Cell]
    folder: Path
    target: Target
    options: Options
    given: Given
    show_records: bool
    threads: int

    def attacked(self, cell: Cell) -> AttackResult | None:
        """The cell's attack, if it has been made with these options."""
        for found in AttackResult.load_all(self.folder / cell.name, show_records=self.show_records):
            lacks_pictures = self.show_records and any(
                f.closest.psnr and not f.picture for f in found.findings
            )
            if (found.target, found.options) == (self.target, self.options.given()) and not lacks_pictures:
                return found
        return None

    def do(self, _: object = None) -> None:
        """Take each cell that no other worker has taken."""
        for cell in self.cells:
            with suppress(Timeout), FileLock(self.folder / cell.name / ".claim", timeout=0):
                if not self.attacked(cell):
                    self._run(cell)

    def _run(self, cell: Cell) -> None:
        out, given = self.folder / cell.name, self.given
        threads = {"federation.threads": cell.config.federation.threads or self.threads}
        with _naming(cell):
            secure_fcil.run(cell.config, out, overrides=threads, in_process=True, **given._asdict())
            attack_run(
                out,
                self.target,
                None,
                self.options,
                {},
                given,
                show_records=self.show_records,
                shown=Display(),
            )


def run_cells(
    cells: Sequence[Cell],
    out: Path,
    wanted: str | None,
    options: Options,
    given: Given,
    *,
    jobs: int | None,
    show_records: bool,
    shown: Display,
) -> list[Outcome]:
    jobs = min(jobs or cores(), len(cells))
    folder = out.resolve() / "cells"
    target = _checked(cells, folder, wanted, given, shown)
    work = _Work(cells, folder, target, options, given, show_records, thread_share(jobs))
    left = [cell for cell in cells if not work.attacked(cell)]
    shown.say(
        f"Sweeping {len(cells)} cells, of which {len(cells) - len(left)} are done. The target is {target}."
    )
    if left:
        events = Events()
        with workers("sweep's", events, pool=True, preload=[__name__]) as pool:
            pool.start(work.do, range(min(jobs, len(left))))
            while events.empty():
                left = [cell for cell in left if not work.attacked(cell)]
                shown.advance("Cells", len(cells) - len(left), len(cells))
                with suppress(queue.Empty):
                    events.put(events.get(timeout=_POLL_SECONDS))
            if (event := events.get()).kind == "failed":
                raise event.value
    attacks = [attack for cell in cells if (attack := work.attacked(cell))]
    if len(attacks) < len(cells):
        raise ConfigError(f"Another sweep is using {out}. Wait for it, or choose another --out.")
    shown.advance("Cells", len(cells), len(cells))
    return [(Result.load(folder / cell.name), attack) for cell, attack in zip(cells, attacks, strict=True)]


def _checked(cells: Sequence[Cell], folder: Path, wanted: str | None, given: Given, shown: Display) -> Target:
    """Refuse any cell that cannot run before one does, and fill the caches that the cells share."""
    programs, shared = [], set()
    for cell in cells:
        with _naming(cell):
            experiment = prepare(cell.config, **given._asdict())
            program = experiment.program
            if (folder / cell.name / MANIFEST).exists():
                with open_run(folder / cell.name, program.config, experiment.digests(), program.clients):
                    pass
        programs.append(program)
        if experiment.ahead and (key := _inputs_of(cell.config)) not in shared:
            shared.add(key)
            experiment.shards(shown)
    target = chosen_target(wanted, programs)
    if target == "membership":
        raise ConfigError(
            "A sweep compares reconstructions, and membership makes none. Choose another --target, and audit "
            "a cell with `secure-fcil attack OUT/cells/CELL --target membership`."
        )
    return target


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except SecureFcilError as error:
        raise type(error)(f"In the cell {cell.name}: {error}") from error


def _inputs_of(config: Config) -> str:
    return config.model_dump_json(include={"data", "model", "tasks"})
