"""From scores to a verdict, and its reason in a sentence."""

from collections.abc import Sequence

from secure_fcil.reporting.attack_result import Finding, Score, Verdict
from secure_fcil.reporting.formats import counted, percent, rate

ORDER = ("resisted", "inconclusive", "leaks")

_WIDE = 10


def judge(
    attacks: Sequence[Score], baseline: Score, control: Score, threshold: float, values: int
) -> tuple[Verdict, str]:
    """`baseline` is a guess that saw no release: a rate that it reaches too is no leak.

    An input has so many `values`.
    """
    best = max(attacks, key=lambda score: score.reidentified.value)
    found, limit = f"The best attack re-identified {rate(best.reidentified)}", percent(threshold)
    chance = max(threshold, baseline.reidentified.value)
    if control.reidentified.low <= chance:
        return "inconclusive", (
            f"The control without noise re-identified only {rate(control.reidentified)}, so these attacks "
            f"are too weak, or the victims too few, to show what protects them. {found}."
        )
    if best.reidentified.low > chance:
        return "leaks", f"{found} of the victims, above the threshold of {limit}."
    if (copied := max(score.copied for score in attacks)) > baseline.copied:
        copies = f"{counted(copied, 'record')} came out as a near copy"
        if values < _WIDE:
            return (
                "inconclusive",
                f"{copies}, which can be chance with so few values. {found} of the victims.",
            )
        return "leaks", f"{copies}. {found} of the victims."
    if max(score.reidentified.high for score in attacks) < threshold:
        return "resisted", f"{found} of the victims, below the threshold of {limit}."
    return "inconclusive", (
        f"{found} of the victims, which is neither clearly below the threshold of {limit} nor clearly above "
        f"it and chance ({percent(baseline.reidentified.value)}). More victims would narrow the interval."
    )


def doubted(found: Finding, gap: str) -> Finding:
    """What was not attacked cannot be said to have resisted. `gap` says what that is."""
    verdict = "inconclusive" if found.verdict == "resisted" else found.verdict
    return found.model_copy(update={"verdict": verdict, "reason": f"{found.reason} {gap}"})


def worst(findings: Sequence[Finding]) -> Finding:
    return max(
        findings, key=lambda each: (ORDER.index(each.verdict), each.most_identifying.reidentified.value)
    )
