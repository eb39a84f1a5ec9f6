"""`latents` and `features`: stored codes and uploaded feature maps, all of a record's together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attacks import bounds
from attacks.attackers.encodings import WITH_PRIOR, Attacker
from attacks.attackers.view import Release, View, in_batches
from attacks.findings import conclude
from attacks.finished import FinishedRun, nothing_kept
from attacks.options import Options
from attacks.scoring import Scorer, rate_estimate
from attacks.verdicts import doubted
from secure_fcil.errors import ConfigError
from secure_fcil.federation.sample import probe
from secure_fcil.methods.interface import State, entries
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Finding

Attack = Callable[[View], Tensor]

_PER_GROUP = (20, 100)
_MOST_TASKS = 10


@dataclass(frozen=True)
class _Group:
    """Records of one client and task. `exposure` is their dFIL, their releases and their number."""

    client: str
    places: Tensor
    specimens: dict[int, State]
    exposure: tuple[float, int, int]


def attack_run(
    run: FinishedRun, exchanges: Sequence[int], options: Options, own: Mapping[str, Attack], shown: Display
) -> dict[str, Any]:
    program = run.experiment.program
    groups, notes = _chosen(run, exchanges, options.victims)
    positions = [np.unique(np.concatenate(run.hand(g.client)))[g.places.numpy()] for g in groups]
    cast = run.cast(victims := np.concatenate(positions), victims, options)
    labels = torch.from_numpy(run.experiment.dataset.train.labels)
    views = [
        _view(
            run,
            group,
            View([], labels[own_positions].to(program.context.device), cast.prior, None, options.effort),
        )
        for group, own_positions in zip(groups, positions, strict=True)
    ]
    who = "The server" if program.exchanges[exchanges[0]].sends_rows else "Whoever takes a client's memory"
    finding = finding_of(
        views, cast.scorer, f"{who}: the encodings, their labels and the encoders", options, own, shown
    )
    attacked = {group.client for group in groups}
    if gap := run.gaps(attacked, exchanges):
        finding = doubted(finding, gap)
    _, dfil = run.spent(attacked)
    return {"findings": [finding], "notes": notes, **bounds.beside(views, dfil, options.prior_std)}


def finding_of(
    views: Sequence[View],
    scorer: Scorer,
    name: str,
    options: Options,
    own: Mapping[str, Attack],
    shown: Display,
) -> Finding:
    """The scorer's victims are those of the `views`, in order."""
    guessed, controls, linked = defaultdict(list), [], []
    originals = scorer.victims.split([len(view.labels) for view in views])
    gallery, start = torch.cat([scorer.victims, scorer.decoys]), 0
    for done, (view, x) in enumerate(zip(views, originals, strict=True)):
        attacker = Attacker(view)
        for attack, guesses in attacker.guesses():
            shown.advance("Attacks", done, len(views), attack)
            guessed[attack].append(guesses)
        for attack, function in own.items():
            guessed[attack].append(_checked(attack, function(view), x))
        if any(release.noise_std for release in view.releases):
            clean = replace(view.of_records(x, view.labels, noise=False), effort=view.effort / 3)
            controls.append(attacker.with_prior(clean))
        else:
            controls.append(guessed[WITH_PRIOR][-1])
        linked.append(_linked(view, gallery) == torch.arange(start, start := start + len(x), device=x.device))
    shown.advance("Attacks", len(views), len(views))
    prior, labels = views[0].prior, torch.cat([view.labels for view in views])
    joined = {attack: torch.cat(parts) for attack, parts in guessed.items()}
    control = scorer.score("no noise", torch.cat(controls))
    found = conclude(name, scorer, prior, joined, prior.centres(labels), [control], options)
    return found.model_copy(update={"linked": rate_estimate(torch.cat(linked))})


def _linked(view: View, gallery: Tensor) -> Tensor:
    """For an attacker that holds the gallery: which record most likely made each victim's releases."""
    distances = (
        torch.cdist(
            each.values.flatten(1).double(), in_batches(each.encoder, gallery).flatten(1).double()
        ).square()
        * (each.present[:, None] / (each.noise_std or 1) ** 2)
        for each in view.releases
    )
    return torch.stack(list(distances)).sum(0).argmin(1)


def _checked(name: str, guesses: object, victims: Tensor) -> Tensor:
    if not (isinstance(guesses, Tensor) and guesses.shape == victims.shape and guesses.isfinite().all()):
        raise ConfigError(f"The attack {name!r} must return a finite tensor of shape {list(victims.shape)}.")
    return guesses.detach().to(victims)


def _chosen(run: FinishedRun, exchanges: Sequence[int], victims: int) -> tuple[list[_Group], list[str]]:
    """Each task in turn gives its most exposed group. The note says if some tasks give none."""
    by_task = defaultdict(list)
    for client in run.clients:
        for task, group in _groups(run, client, exchanges).items():
            by_task[task].append(group)
    if not by_task:
        raise nothing_kept("encodings")
    exposure = attrgetter("exposure")
    layers = zip_longest(*(sorted(groups, key=exposure, reverse=True) for groups in by_task.values()))
    ranked = [group for layer in layers for group in sorted(filter(None, layer), key=exposure, reverse=True)]
    # A group costs an inverter, however few its records are.
    count = max(min(len(by_task), _MOST_TASKS, victims // _PER_GROUP[0]), -(-victims // _PER_GROUP[1]))
    chosen = ranked[:count]
    shares = (victims // len(chosen) + (place < victims % len(chosen)) for place in range(len(chosen)))
    notes = [f"The {count} most exposed of {len(by_task)} tasks were attacked. More --victims reach more."]
    groups = [
        replace(group, places=group.places[:share]) for group, share in zip(chosen, shares, strict=True)
    ]
    return groups, notes * (count < len(by_task))


def _groups(run: FinishedRun, client: str, exchanges: Sequence[int]) -> dict[tuple[int, ...], _Group]:
    """By the classes of the task in which records were first released. Those released most come first."""
    program, specimens = run.experiment.program, run.specimens(client, exchanges)
    dfil = budget.per_release if (budget := program.fisher_budget(client)) else np.inf
    firsts, releases = defaultdict[tuple[int, ...], list[int]](list), Counter[int]()
    for index, specimen in specimens.items():
        task = program.context.curriculum.tasks[program.exchanges[index].task]
        firsts[task] += [place for place in specimen["places"].tolist() if place not in releases]
        releases.update(specimen["places"].tolist())
    groups = {}
    for task, places in firsts.items():
        if places := sorted(places, key=releases.__getitem__, reverse=True)[: _PER_GROUP[1]]:
            times = round(fmean(releases[place] for place in places))
            groups[task] = _Group(client, torch.tensor(places), specimens, (dfil, times, len(places)))
    return groups


def _view(run: FinishedRun, group: _Group, empty: View) -> View:
    program, releases, decoder = run.experiment.program, [], None
    device = program.context.device
    for index, specimen in group.specimens.items():
        if not (matches := group.places[:, None] == specimen["places"]).any():
            continue
        task = program.exchanges[index].task
        encoder, decoder = program.method.codec(task, run.state_after(task)) or (None, None)
        if encoder is not None:
            encoder.load_state_dict(entries(specimen, "encoder/"), strict=False)
            encoder.eval().requires_grad_(False)
        if encoder is None or not probe(encoder, program).allclose(
            specimen.get("probe", torch.tensor(torch.nan)), 1e-2, 1e-3
        ):
            raise ConfigError(
                f"{program.config.method.name}'s encoder cannot be rebuilt. Its `codec` must return a module "
                "like the one that it gives to `rows`."
            )
        values = specimen["values"][matches.int().argmax(1)]
        values[~matches.any(1)] = 0
        releases.append(
            Release(
                run.from_inputs(encoder),
                values.to(device),
                float(specimen["noise_std"]),
                matches.any(1).to(device),
            )
        )
    return replace(empty, releases=releases, decoder=None if run.experiment.ahead else decoder)
