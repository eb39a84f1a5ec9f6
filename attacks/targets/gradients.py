"""`gradients`: a round's weight update. Of the clients' own, the one with the fewest records is attacked."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from attacks.attackers.updates import LabelReader, evening_weights, matching_inputs
from attacks.findings import conclude
from attacks.finished import FinishedRun, nothing_kept
from attacks.options import Options
from attacks.replay import descended
from attacks.scoring import paired
from attacks.targets.sums import Summed
from attacks.verdicts import doubted
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Finding

_MAX_GUESSES = 8
_CONTROLS = 8


def attack_view(
    run: FinishedRun, view: str, sums: Sequence[Summed], options: Options, shown: Display
) -> Finding:
    # Under DP a client whose noised count is zero uploads zeros.
    if not (sent := [each for each in sums if any(value.any() for value in each.uploads.values())]):
        raise nothing_kept("update")
    summed = min(sent, key=lambda each: len(each.members))
    victims = summed.members[torch.randperm(len(summed.members))[: options.victims].numpy()]
    cast = run.cast(victims, summed.members, options)
    prior, scorer = cast.prior, replace(cast.scorer, unordered=True)
    objective, gradient = descended(run, summed.client, summed.index, summed.specimen, summed.uploads)

    shown.advance("Attacks", 0, 1 + _CONTROLS, view)
    read = LabelReader(objective, prior)
    labels = read(gradient, min(len(summed.members), _MAX_GUESSES))
    weights, match = (
        evening_weights(objective, prior),
        partial(matching_inputs, objective, prior=prior, effort=options.effort),
    )
    guesses = {
        "gradient matching": paired(scorer.victims, match(gradient, labels)),
        "gradient matching, evened": paired(scorer.victims, match(gradient, labels, weights=weights)),
    }
    control = scorer.of_decoys(torch.arange(min(_CONTROLS, len(scorer.decoys))))
    singles: list[torch.Tensor] = []
    for x, label in zip(control.victims.split(1), cast.spare.split(1), strict=False):
        shown.advance("Attacks", 1 + len(singles), 1 + _CONTROLS, "control")
        own = objective.gradient(x, label)
        singles.append(match(own, read(own, 1), weights=weights))
    shown.advance("Attacks", 1 + _CONTROLS, 1 + _CONTROLS)

    controls = [control.score("no noise, one record's gradient", torch.cat(singles))]
    chance = paired(scorer.victims, prior.draws(labels))
    found = conclude(view, scorer, prior, guesses, chance, controls, options)
    if len(summed.members) > _MAX_GUESSES:
        gap = (
            f"The update is of {len(summed.members):,} records, and the attack looks for only {_MAX_GUESSES}."
        )
        found = doubted(found, gap)
    true = torch.from_numpy(run.experiment.dataset.train.labels[summed.members])
    shares = (
        each.bincount(minlength=max(objective.classes) + 1) / len(each) for each in (true, labels.cpu())
    )
    return found.model_copy(update={"labels_recovered": float(torch.minimum(*shares).sum())})
