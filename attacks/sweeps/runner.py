"""Trains and attacks the cells, side by side. A cell's own folder is all that is needed to resume it."""

import queue
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

import secure_fcil
from attacks.options import Options
from attacks.runs import attack_run, chosen_target
from attacks.sweeps.cells import Cell
from secure_fcil.config import Config
from secure_fcil.errors import ConfigError
from secure_fcil.federation.cluster import cluster
from secure_fcil.federation.compute import cores, thread_share
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.processes import Events, workers
from secure_fcil.federation.reopening import Given
from secure_fcil.federation.run_directory import MANIFEST, check_begun, open_run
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

    def do_begun(self, cell: Cell) -> None:
        """A cell whose ledgers exist. Starting it afresh would spend its records' budget again."""
        with cell.named():
            check_begun(self.folder / cell.name)
        replace(self, cells=[cell]).do()

    def _run(self, cell: Cell) -> None:
        out, given = self.folder / cell.name, self.given
        with cell.named():
            secure_fcil.run(cell.config, out, in_process=True, **given._asdict())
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
    ray: str | None,
    show_records: bool,
    shown: Display,
) -> list[Outcome]:
    folder, events = out.resolve() / "cells", Events()
    side_by_side = min(jobs or cores(), len(cells))
    cells = [_with_threads(cell, 1 if ray else thread_share(side_by_side)) for cell in cells]
    target = _checked(cells, folder, wanted, given, shown, begin=ray is not None)
    work = _Work(cells, folder, target, options, given, show_records)
    left = [cell for cell in cells if not work.attacked(cell)]
    shown.say(
        f"Sweeping {len(cells)} cells, of which {len(cells) - len(left)} are done. The target is {target}."
    )
    if left:
        with ExitStack() as stack:
            if ray is None:
                pool = stack.enter_context(workers("sweep's", events, pool=True, preload=[__name__]))
                pool.start(work.do, range(min(side_by_side, len(left))))
            else:
                needs = left[0].config
                stack.enter_context(cluster(ray, "sweep's", events)).start(
                    replace(work, cells=()).do_begun,
                    left,
                    folder,
                    cpus=needs.federation.threads or 1,
                    gpu=needs.device != "cpu",
                    at_once=jobs,
                )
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


def _with_threads(cell: Cell, threads: int) -> Cell:
    federation = cell.config.federation
    federation = federation.model_copy(update={"threads": federation.threads or threads})
    return replace(cell, config=cell.config.model_copy(update={"federation": federation}))


def _checked(
    cells: Sequence[Cell], folder: Path, wanted: str | None, given: Given, shown: Display, *, begin: bool
) -> Target:
    """Refuse any cell that cannot run before one does, and fill the caches that the cells share.

    With `begin`, each cell's folder and ledgers are made too.
    """
    programs, shared = [], set()
    for cell in cells:
        with cell.named():
            experiment = prepare(cell.config, **given._asdict())
            program = experiment.program
            if begin or (folder / cell.name / MANIFEST).exists():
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


def _inputs_of(config: Config) -> str:
    return config.model_dump_json(include={"data", "model", "tasks"})
