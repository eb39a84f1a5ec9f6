"""Attacks a finished run."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attacks.findings import result_of
from attacks.finished import FinishedRun, finished_run, nothing_kept
from attacks.options import Options
from attacks.sites import finished_site
from attacks.targets import encodings, gradients, membership, prototypes, proxy, sums
from attacks.verdicts import doubted
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, suggest
from secure_fcil.federation.program import Program
from secure_fcil.federation.reopening import Given
from secure_fcil.federation.sample import exchanges_that_read, update_exchange
from secure_fcil.methods import class_sums
from secure_fcil.privacy.releases import Encodings, Statistic
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import TARGETS, AttackResult, Target


def exchanges_by_target(program: Program) -> dict[Target, list[int]]:
    """The targets that a run has, the one that concerns single records most directly first."""
    encoded = exchanges_that_read(program, Encodings)
    proxied = proxy.exchanges(program)
    statistics = exchanges_that_read(program, Statistic)
    found: dict[Target, list[int]] = {
        "features": [i for i in encoded if program.exchanges[i].sends_rows and i not in proxied],
        "latents": [index for index in encoded if not program.exchanges[index].sends_rows],
        "prototypes": [index for index in statistics if class_sums.NAME in program.exchanges[index].uploads],
        "gradients": update_exchange(program) + proxied,
        "membership": list(range(len(program.exchanges))),
    }
    return {target: exchanges for target, exchanges in found.items() if exchanges}


def chosen_target(wanted: str | None, programs: list[Program]) -> Target:
    """`wanted`, or else the first target that all the programs have."""
    each = list(map(exchanges_by_target, programs))
    common = [target for target in each[0] if all(target in targets for targets in each)]
    if wanted is not None and wanted not in TARGETS:
        raise ConfigError(f"{wanted!r} is not a target. {suggest(wanted, TARGETS)}")
    if not (fitting := [target for target in common if wanted in (None, target)]):
        names = " or ".join(dict.fromkeys(program.config.method.name for program in programs))
        raise ConfigError(
            f"With these settings {names} releases no {wanted}. Choose from {', '.join(common)}."
        )
    return fitting[0]


def attack_run(
    path: Path,
    wanted: str | None,
    client: str | None,
    options: Options,
    own: Mapping[str, encodings.Attack],
    given: Given,
    *,
    show_records: bool,
    shown: Display,
) -> AttackResult:
    started = time.monotonic()
    site = Site(path.resolve())
    with finished_site(site, client) if site.exists else finished_run(path, client, given) as run:
        program = run.experiment.program
        target = chosen_target(wanted, [program])
        if own and target not in ("latents", "features"):
            raise ConfigError(
                f"Your own attacks apply to latents and features, not to {target}. Leave them out."
            )
        with program.computing("attack", target):
            fields = _attack(run, target, options, own, shown, one_client=client is not None or site.exists)
        fields["options"] = {
            name: value for name, value in (("client", client), ("attacks", list(own))) if value
        }
        result = result_of(target, fields, options, started, public=run.public, show_records=show_records)
        result.save(path)
    return result


def _attack(
    run: FinishedRun,
    target: Target,
    options: Options,
    own: Mapping[str, encodings.Attack],
    shown: Display,
    *,
    one_client: bool,
) -> dict[str, Any]:
    exchanges = exchanges_by_target(run.experiment.program)[target]
    if target == "membership":
        return membership.attack_run(run, options, shown)
    if target in ("latents", "features"):
        return encodings.attack_run(run, exchanges, options, own, shown)
    proxied = [index for index in proxy.exchanges(run.experiment.program) if index in exchanges]
    exchanges = [index for index in exchanges if index not in proxied]
    if not (views := sums.readable(run, exchanges, own=one_client)):
        raise nothing_kept(target)
    attack_view = prototypes.attack_view if target == "prototypes" else gradients.attack_view
    findings = [attack_view(run, view, found, options, shown) for view, found in views.items()]
    if gap := run.gaps(run.clients, exchanges):
        findings = [doubted(found, gap) for found in findings]
    findings += [proxy.attack_run(run, proxied, options, shown)] if proxied else []
    return {"findings": findings, "notes": [sums.CIPHERTEXT] if run.encrypted else []}
