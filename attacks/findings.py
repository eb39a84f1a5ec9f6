"""Scores the guesses of the attackers with one view, judges them, and sums up all views."""

import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from attacks.attackers.priors import Prior
from attacks.options import Options
from attacks.pictures import grid
from attacks.scoring import Scorer
from attacks.verdicts import judge, worst
from secure_fcil.reporting.attack_result import AttackResult, Finding, Score, Target


def conclude(
    view: str,
    scorer: Scorer,
    prior: Prior,
    guesses: Mapping[str, Tensor],
    from_labels: Tensor,
    controls: list[Score],
    options: Options,
) -> Finding:
    """`from_labels` are guesses made without the release. The first of the `controls` must succeed."""
    attacks = [scorer.score(name, guessed) for name, guessed in guesses.items()]
    baseline = scorer.score("a guess from the label alone", from_labels)
    verdict, reason = judge(attacks, baseline, controls[0], options.threshold, prior.mean.numel())
    return Finding(
        view=view,
        verdict=verdict,
        reason=reason,
        gallery=len(scorer.victims) + len(scorer.decoys),
        auxiliary=len(prior.x),
        prior_mse=float((scorer.victims - prior.mean).square().mean()),
        attacks=attacks,
        baseline=baseline,
        controls=controls,
        picture=grid(scorer.victims, guesses) if scorer.pixels else None,
    )


def result_of(
    target: Target,
    fields: dict[str, Any],
    options: Options,
    started: float,
    *,
    public: bool,
    show_records: bool,
) -> AttackResult:
    """The headline figures are those of the view that fares worst. `started` is a `time.monotonic()`."""
    if findings := fields.get("findings"):
        headline = worst(findings)
        shown = public or show_records
        fields = fields | {
            "verdict": headline.verdict,
            "reason": headline.reason,
            "prior_mse": headline.prior_mse,
            "best_mse": headline.closest.mse.value,
            "reidentified": headline.most_identifying.reidentified.value,
            "findings": [each if shown else each.model_copy(update={"picture": None}) for each in findings],
        }
    return AttackResult(
        target=target,
        threshold=options.threshold,
        public=public,
        options=options.given() | fields.pop("options", {}),
        seconds=time.monotonic() - started,
        **fields,
    )
