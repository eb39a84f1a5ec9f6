"""Plans, methods, results, attacks and sweeps as text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from secure_fcil.reporting.formats import counted, duration, figure, interval, percent, rate, size, spent

if TYPE_CHECKING:
    from attacks.sweeps.summary import SweepResult
    from secure_fcil.deployment.results import OwnResults
    from secure_fcil.federation.plan import Plan
    from secure_fcil.reporting.attack_result import AttackResult
    from secure_fcil.reporting.result import Result

_MAX_CONTENTS = 3


def _print(*parts: object) -> None:
    Console(markup=False, highlight=False, emoji=False, force_jupyter=False).print(*parts)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*row)
    _print(table)


def _guarantees(run: Plan | Result, dfil: float | None) -> str:
    privacy = "off" if run.epsilon is None else f"epsilon {spent(run.epsilon)} at delta {run.delta:g}"
    total = "off" if dfil is None else f"{spent(dfil)} for a record in all"
    return f"Encryption: {'on' if run.encrypted else 'off'}. Differential privacy: {privacy}. dFIL: {total}."


def _contents(names: Sequence[str]) -> str:
    more = len(names) - _MAX_CONTENTS
    return ", ".join(names[-_MAX_CONTENTS:]) + (f" and {more} more" if more > 0 else "")


def show_plan(plan: Plan) -> None:
    classes = counted(len({name for task in plan.tasks for name in task}), "class", "classes")
    _print(
        f"{plan.method}: {counted(plan.clients, 'client')}, {classes} in {counted(len(plan.tasks), 'task')}."
    )
    _print(_guarantees(plan, plan.dfil))
    if plan.dfil_releases:
        _print(f"Its dFIL is shared equally among {counted(plan.dfil_releases, 'release')}.")
    _print("\nWhat leaves each client:")
    _table(
        ["Exchange", "Contents", "Times", "Values", "Size", "Protected by"],
        (
            [
                u.exchange,
                _contents(u.contents),
                str(u.times),
                f"{u.values:,}",
                size(u.size) + " a record" * u.per_record,
                u.protection,
            ]
            for u in plan.uploads
        ),
    )
    if plan.releases:
        _print(
            "How a record's budget is split. Noise is in clip norms; epsilons compose to less than their sum:"
        )
        _table(
            ["Release", "Share", "Steps", "Sample rate", "Clip norm", "Noise", "Epsilon alone"],
            (
                [r.name, percent(r.share), str(r.steps)]
                + [f"{value:.3g}" for value in (r.sample_rate, r.clip_norm, r.noise_multiplier)]
                + [spent(r.epsilon_alone)]
                for r in plan.releases
            ),
        )
    _print(
        f"Traffic: about {size(plan.bytes_up)} of sums up from all clients, and the model down each exchange."
    )
    _print(f"Treated as public: {', '.join(['the configuration', *plan.public])}.")
    for limit in plan.limits:
        _print(f"\n{limit}")


def show_methods(methods: Iterable[dict[str, Any]]) -> None:
    _table(
        ["Method", "Protections", "What it does"],
        ([method["name"], ", ".join(method["protections"]), method["summary"]] for method in methods),
    )


def show_result(result: Result) -> None:
    _print(
        f"Last accuracy {percent(result.last_accuracy)}, average {percent(result.average_accuracy)}, "
        f"forgetting {percent(result.forgetting)}."
    )
    _print(_guarantees(result, result.dfil_spent))
    _print(f"{size(result.bytes_up)} up, {size(result.bytes_down)} down, {duration(result.seconds)}.")
    for note in result.notes:
        _print(f"Note: {note}")


def show_attack(result: AttackResult) -> None:
    for found in result.findings:
        _print(f"{found.view}. Guessing the mean gives an MSE of {figure(found.prior_mse)}.")
        named = [(score.name, score) for score in (*found.attacks, found.baseline)]
        named += [(f"class size: {score.name}", score) for score in found.by_class_size]
        named += [(f"control: {score.name}", score) for score in found.controls]
        _table(
            ["Attack", "MSE", "PSNR", "Re-identified"],
            ([name, interval(s.mse), interval(s.psnr), rate(s.reidentified)] for name, s in named),
        )
        if found.linked:
            _print(f"An attacker that holds the gallery links {rate(found.linked)} of the victims.")
    if audit := result.audit:
        guessings = [(each.name, each) for each in audit.attacks] + [("control: no noise", audit.control)]
        _table(
            ["Judged from", "Guesses", "Correct", "Epsilon is at least"],
            ([name, str(g.guesses), str(g.correct), f"{g.epsilon_lower_bound:.2f}"] for name, g in guessings),
        )
    if result.dfil:
        exists = " No such attacker exists here." * (result.unbiased_exists is False)
        _print(
            f"At dFIL {spent(result.dfil)}, an unbiased attacker's MSE is at least "
            f"{figure(result.bound_unbiased)}.{exists} Any attacker's is at least "
            f"{figure(result.bound_van_trees)} on inputs smoothed by noise of deviation {result.prior_std}."
        )
    for note in result.notes:
        _print(f"Note: {note}")
    _print(f"Verdict on {result.target}: {result.verdict}. {result.reason}")


def show_sweep(sweep: SweepResult) -> None:
    from attacks.sweeps.files import HEADINGS, table

    # So that it fits in 80 columns.
    shown = [place for place, heading in enumerate(HEADINGS) if heading not in ("Task-aware", "Mean guess")]
    head, *rows = ([row[place] for place in shown] for row in (HEADINGS, *table(sweep)))
    _table(head, rows)
    for series in sweep.series:
        _print(f"{series.name}: " * bool(series.name) + series.conclusion)


def show_status(progress: dict[str, Any]) -> None:
    done = f"{progress['exchange']} of {counted(progress['exchanges'], 'exchange')} done"
    now = ": ".join(filter(None, (progress["label"], progress["phase"])))
    _print(f"{now[:1].upper()}{now[1:].rstrip('.')}. {done}; the quorum is {progress['quorum']}.")
    times = ("awaited_seconds", "silent_seconds")
    _table(
        ["Client", "State", "Awaited for", "Not heard for"],
        (
            [c["name"], c["state"], *(duration(c[t]) if t in c else "" for t in times)]
            for c in progress["clients"]
        ),
    )


def show_own_results(results: OwnResults) -> None:
    _print(f"{counted(results.usable, 'record')} to train on, and {results.held_out:,} to test on.")
    for reason, count in results.skipped.items():
        _print(f"Skipped {count:,}: {reason}.")
    rows = []
    for number, part in results.parts.items():
        used = part.records if part.counted else 0
        rows.append([str(number), f"{used:,}", f"{part.counted} of {part.exchanges}"])
        if task := results.tasks.get(number):
            rows[-1] += [
                "" if share is None else percent(share) for share in (task.accuracy, task.personal_accuracy)
            ]
            rows[-1] += ["off" if cost is None else spent(cost) for cost in (task.epsilon, task.dfil)]
    _table(["Task", "Records used", "In totals", "Accuracy so far", "Own model's", "Epsilon", "dFIL"], rows)
