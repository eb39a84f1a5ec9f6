"""The attacks and the sweep as functions. Heavy libraries are imported once the arguments are checked."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attacks.options import Options
from attacks.sweeps.cells import DFIL, EPSILON, SEED, grid
from secure_fcil.api import Folder
from secure_fcil.config_file import IN_MEMORY, ConfigSource, Overrides
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError
from secure_fcil.progress import display
from secure_fcil.reporting.attack_result import AttackResult
from secure_fcil.reporting.result import Result

if TYPE_CHECKING:
    from torch import Tensor, nn

    from attacks.attackers.view import Function, View
    from attacks.sweeps.summary import SweepResult

OwnAttacks = Mapping[str, Callable[["View"], "Tensor"]]


def attack(
    run: Folder,
    target: str | None = None,
    *,
    client: str | None = None,
    show_records: bool = False,
    attacks: OwnAttacks | None = None,
    model: nn.Module | None = None,
    train: object = None,
    test: object = None,
    progress: bool = False,
    **options: Any,
) -> AttackResult:
    """Attack what the finished run in the folder `run` released, and write its attack.json.

    `options` are `victims`, `auxiliary`, `effort`, `threshold` and `prior_std`. `attacks` are your own, by
    name. A run that was given `model`, `train` or `test` in Python needs them again.
    """
    checked = Options.of(options)
    if not Site(Path(run)).exists:
        Result.load(Path(run))
    from attacks.runs import attack_run
    from secure_fcil.federation.reopening import Given

    with display(progress) as shown:
        given = Given(model, train, test)
        return attack_run(
            Path(run), target, client, checked, attacks or {}, given, show_records=show_records, shown=shown
        )


def attack_encoder(
    encoder: Function,
    victims: object,
    auxiliary: object,
    *,
    dfil: float | None,
    releases: int = 1,
    decoder: Function | None = None,
    attacks: OwnAttacks | None = None,
    seed: int = 42,
    progress: bool = False,
    **options: Any,
) -> AttackResult:
    """Release each of the `victims` through `encoder`, `releases` times at `dfil` each, and attack that.

    `victims` and `auxiliary` are arrays, or (x, labels) tuples if the attacker knows the labels.
    """
    checked = Options.of(options)
    from attacks import encoders

    with display(progress) as shown:
        return encoders.attack_encoder(
            encoder, victims, auxiliary, dfil, releases, decoder, attacks or {}, checked, seed, shown
        )


def sweep(
    config: ConfigSource,
    out: Folder,
    *,
    dfil: Iterable[float | str | None] | None = None,
    epsilon: Iterable[float | str | None] | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    seeds: Iterable[int] | None = None,
    overrides: Overrides = (),
    target: str | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    show_records: bool = False,
    model: nn.Module | None = None,
    train: object = None,
    test: object = None,
    progress: bool = False,
    **options: Any,
) -> SweepResult:
    """Train and attack each combination of the values, `jobs` at a time. Given the same `out` again, resume.

    `vary` gives the values of any other keys of the config. With `ray`, the address of a Ray cluster, the
    cells run on its nodes. The rest is as for `run` and `attack`.
    """
    checked, axes = Options.of(options), dict(vary or {})
    for key, values in {DFIL: dfil, EPSILON: epsilon, SEED: seeds}.items():
        if values is not None and axes.setdefault(key, values) is not values:
            raise ConfigError(f"{key} is swept twice. Give its values once.")
    if jobs is not None and not (isinstance(jobs, int) and jobs > 0):
        raise ConfigError(f"jobs = {jobs!r} is wrong: give a whole number of at least 1.")
    cells = grid(config, overrides, axes, None if train is None else IN_MEMORY)
    from secure_fcil.early_checks import check_early
    from secure_fcil.federation.cluster import check_portable

    for cell in cells:
        with cell.named():
            check_early(cell.config, given_test=test is not None)
    if ray is not None:
        check_portable(out, (model, train, test))
    from attacks.sweeps.files import write_files
    from attacks.sweeps.runner import run_cells
    from attacks.sweeps.summary import Row, SweepResult
    from secure_fcil.federation.reopening import Given

    with display(progress) as shown:
        given = Given(model, train, test)
        outcomes = run_cells(
            cells,
            Path(out),
            target,
            checked,
            given,
            jobs=jobs,
            ray=ray,
            show_records=show_records,
            shown=shown,
        )
    result = SweepResult(
        Path(out), [Row(cell, *outcome) for cell, outcome in zip(cells, outcomes, strict=True)]
    )
    write_files(result)
    return result
