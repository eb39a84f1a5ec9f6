"""`latents` and `features`: stored codes and uploaded feature maps, all of a record's together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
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
from secure_fcil.errors import ConfigError
from secure_fcil.federation.sample import probe
from secure_fcil.methods.interface import State, entries
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Finding

Attack = Callable[[View], Tensor]

_PER_GROUP = 100


@dataclass(frozen=True)
class _Group:
    """Records of one client that went through the same encoders: their places, and the specimens of those."""

    client: str
    places: Tensor
    specimens: dict[int, State]


def attack_run(
    run: FinishedRun, exchanges: Sequence[int], options: Options, own: Mapping[str, Attack], shown: Display
) -> dict[str, Any]:
    program, notes = run.experiment.program, []
    groups = _chosen(run, exchanges, options.victims)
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
    for client in sorted(attacked):
        made = [index for index in exchanges if client in program.rounds[index].contributors]
        if missing := len(made) - len(run.specimens(client, made)):
            notes.append(f"{missing} of {client}'s releases did not fit in federation.attack_sample_bytes.")
    if notes and finding.verdict == "resisted":
        finding = finding.model_copy(
            update={"verdict": "inconclusive", "reason": "Some releases were not kept."}
        )
    spent = [client.dfil_spent for client in run.result.clients if client.name in attacked]
    dfil = None if None in spent else max(filter(None, spent))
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


def _chosen(run: FinishedRun, exchanges: Sequence[int], victims: int) -> list[_Group]:
    """Each task in turn gives its most exposed group: that with the least noise, then the most releases."""
    program, by_task = run.experiment.program, defaultdict(list)
    for client in run.clients:
        budget, specimens = program.fisher_budget(client), run.specimens(client, exchanges)
        first: dict[int, tuple[int, ...]] = {}
        releases: dict[int, list[int]] = defaultdict(list)
        for index, specimen in specimens.items():
            for place in specimen["places"].tolist():
                first.setdefault(place, program.context.curriculum.tasks[program.exchanges[index].task])
                releases[place].append(index)
        for task in dict.fromkeys(first.values()):
            places = sorted((p for p in first if first[p] == task), key=lambda p: -len(releases[p]))[
                :_PER_GROUP
            ]
            used = {index: specimens[index] for index in sorted({i for p in places for i in releases[p]})}
            exposure = budget.per_release if budget else np.inf, np.mean([len(releases[p]) for p in places])
            by_task[task].append(
                ((exposure[0], round(exposure[1]), len(places)), _Group(client, torch.tensor(places), used))
            )
    ranked = (sorted(found, key=lambda pair: pair[0], reverse=True) for found in by_task.values())
    groups: list[_Group] = []
    # A group costs an inverter, however few its records are.
    most = max(len(by_task), -(-victims // _PER_GROUP))
    for _, group in (pair for layer in zip_longest(*ranked) for pair in layer if pair):
        if victims > 0 and len(groups) < most:
            groups.append(replace(group, places=group.places[:victims]))
            victims -= len(groups[-1].places)
    if not groups:
        raise nothing_kept("encodings")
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
