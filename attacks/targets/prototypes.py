"""`prototypes`: class sums and Gram matrices. The smallest classes are attacked first."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.attackers.statistics import Statistics, all_records, class_inputs
from attacks.attackers.view import Function, in_batches
from attacks.findings import conclude
from attacks.finished import Cast, FinishedRun
from attacks.options import Options
from attacks.replay import summed_features
from attacks.scoring import paired
from attacks.targets.sums import Summed
from attacks.verdicts import doubted
from secure_fcil.federation.sample import FEW_RECORDS
from secure_fcil.methods import class_sums, ridge
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Finding, Score
from secure_fcil.reporting.formats import counted

_MEANS, _JOINT = "one input for each class", "all records, from the Gram matrix too"
_PER_CLASS, _PER_UPLOAD = 50, 100
_SIZES = {
    "1 record": (1, 1),
    "2 to 4": (2, 4),
    "5 to 16": (5, 16),
    "17 to 64": (17, 64),
    "over 64": (65, np.inf),
}
_CONTROLS = {1: 16, 2: 8, 4: 4, 16: 2}  # Records in a class: the number of such classes.


def attack_view(
    run: FinishedRun, view: str, sums: Sequence[Summed], options: Options, shown: Display
) -> Finding:
    labels = run.experiment.dataset.train.labels
    ranked = sorted(sums, key=lambda each: np.unique(labels[each.members], return_counts=True)[1].min())
    chosen = ranked[: -(-options.victims // _PER_UPLOAD)]
    picked = [_victims(each.members, labels)[: -(-options.victims // len(chosen))] for each in chosen]
    victims, sizes = np.concatenate(picked).T
    cast = run.cast(victims, np.concatenate([each.members for each in chosen]), options)
    prior, scorer = cast.prior, replace(cast.scorer, unordered=True)
    means, joint, chance, unsolved = [], [], [], []
    for done, (each, x) in enumerate(zip(chosen, scorer.victims.split(list(map(len, picked))), strict=True)):
        shown.advance("Attacks", done, len(chosen), view)
        seen = _statistics(run, each)
        means.append(paired(x, class_inputs(seen, prior, options.effort)))
        solved = None if seen.gram is None else all_records(seen, seen.gram, prior, options.effort)
        joint.append(means[-1] if solved is None else paired(x, solved))
        unsolved += [each] * (solved is None)
        guessed = seen.labels if solved is None else seen.labels.repeat_interleave(seen.records)
        chance.append(paired(x, torch.cat([prior.centres(seen.labels), prior.draws(guessed)])))
    guesses = {_MEANS: torch.cat(means)}
    if len(unsolved) < len(chosen):
        guesses[_JOINT] = torch.cat(joint)
    controls = _controls(replace(cast, scorer=scorer), seen.features, options.effort)
    shown.advance("Attacks", len(chosen), len(chosen))
    found = conclude(view, scorer, prior, guesses, torch.cat(chance), controls, options)
    program = run.experiment.program
    if any(ridge.GRAM in program.exchanges[each.index].uploads for each in unsolved) and not program.budget:
        found = doubted(
            found,
            f"An exact Gram matrix was not attacked: it has over {FEW_RECORDS} records, or was not kept.",
        )
    best = guesses[found.most_identifying.name]
    groups = {
        name: torch.from_numpy((low <= sizes) & (sizes <= high)) for name, (low, high) in _SIZES.items()
    }
    by_size = [scorer.only(own).score(name, best[own]) for name, own in groups.items() if own.any()]
    return found.model_copy(update={"by_class_size": by_size})


def _victims(members: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows of a record's position and the size of its class, the smallest classes first."""
    members = members[torch.randperm(len(members)).numpy()]
    classes = sorted((members[labels[members] == label] for label in np.unique(labels[members])), key=len)
    return np.array([(member, len(own)) for own in classes for member in own[:_PER_CLASS]])


def _statistics(run: FinishedRun, summed: Summed) -> Statistics:
    program, sums = run.experiment.program, class_sums.ClassSums.of(summed.uploads)
    classes = torch.tensor(program.context.curriculum.tasks[program.exchanges[summed.index].task])
    counts, gram, device = sums.counts.float(), None, program.context.device
    if ridge.GRAM in summed.uploads:
        gram = ridge.unpack(summed.uploads[ridge.GRAM], sums.features.shape[1]).to(device)
        # Features have length 1, so the trace counts the records. Under DP the class counts are weighted.
        counts = counts * float(gram.trace()) / max(float(counts.sum()), 1e-30)
        gram = gram if 0 < counts.round().clamp(min=0).sum() <= FEW_RECORDS else None
    present = sums.means().any(1) | ~sums.means().any()
    features = summed_features(run, summed.client, summed.index, summed.specimen)
    noise_stds = (
        sums.noise_variance.sqrt() / sums.counts.maximum(sums.features.norm(dim=1)).clamp(min=1e-30)
    ).float()
    parts = (part[present].to(device) for part in (classes, counts, sums.means(), noise_stds))
    return replace(Statistics(features, *parts), gram=gram)


def _controls(cast: Cast, features: Function, effort: float) -> list[Score]:
    """Classes of a few decoys, whose exact means go through the same attack."""
    scores, order = [], cast.spare.argsort(stable=True)
    for size, wanted in _CONTROLS.items():
        classes = [own for own in order.split(size) if (cast.spare[own] == cast.spare[own[0]]).sum() == size]
        if not (classes := classes[:: max(1, len(classes) // wanted)][:wanted]):
            break
        places: Tensor = torch.stack(classes)
        scorer = cast.scorer.of_decoys(places.flatten())
        means = in_batches(features, scorer.victims).unflatten(0, places.shape).mean(1)
        labels = cast.spare[places[:, 0]]
        seen = Statistics(features, labels, torch.full_like(labels, size), means, means.new_zeros(len(means)))
        guesses = class_inputs(seen, cast.prior, effort)
        name = f"no noise, {counted(size, 'record')} in a class"
        scores.append(scorer.score(name, guesses.repeat_interleave(size, 0)))
    return scores
