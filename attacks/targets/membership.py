"""`membership`: retrains the run's method on canaries, and bounds epsilon from below.

One client holds canaries and nothing else, which is the hardest case that DP must cover.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attacks.attackers.membership import Evidence, Watcher
from attacks.epsilon_bound import lower_bound
from attacks.finished import FinishedRun
from attacks.options import Options
from secure_fcil.config_file import load_config
from secure_fcil.data.draws import fingerprints
from secure_fcil.data.records import Records
from secure_fcil.federation.design import design
from secure_fcil.federation.program import Program
from secure_fcil.federation.rehearsal import run_alone
from secure_fcil.federation.scaling import standardiser
from secure_fcil.federation.shard import Shard
from secure_fcil.methods.interface import State
from secure_fcil.privacy.releases import PrivateData
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Audit, Guessing, Verdict

_CANARIES = 2000
_PER_TASK, _PER_TRAINING = 100, 2000
_WHITE_PIXELS = 0.15
# The shares of the canaries that are guessed to be in and out. A member that DP-SGD never drew looks out.
_SHARES = ((0.02, 0.02), (0.1, 0.1), (0.25, 0.25), (0.4, 0.4), (0.05, 0), (0.15, 0))
_RISK = 0.05


def attack_run(run: FinishedRun, options: Options, shown: Display) -> dict[str, Any]:
    program = run.experiment.program
    claimed, _ = run.spent(run.clients)
    wanted = options.victims if "victims" in options.given() else _CANARIES
    trainings = -(-wanted // min(_PER_TRAINING, _PER_TASK * len(program.context.curriculum.tasks)))
    size = -(-wanted // trainings)
    made = {
        client: [
            release
            for e, r in zip(program.exchanges, program.rounds, strict=True)
            if client in r.contributors
            for release in e.reads
        ]
        for client in run.clients
    }
    client = max(made, key=lambda client: (len(set(made[client])), len(made[client])))
    attacks = controls = _audit(program, client, trainings, size, shown, "Trainings")
    if program.budget or program.config.privacy.uses_dfil:
        off = {"privacy.epsilon": "off", "privacy.dfil": "off", "privacy.dfil_by_client": {}}
        exact = design(
            load_config(program.config, off), program.context.schema, run.given.model, run.sites
        ).program
        controls = _audit(exact, client, trainings, size, shown, "Trainings without noise")
    found, control = (max(each, key=lambda g: g.epsilon_lower_bound) for each in (attacks, controls))
    verdict, reason = _judge(found.epsilon_lower_bound, control.epsilon_lower_bound, claimed)
    if unmade := {release.name for each in program.exchanges for release in each.reads} - {
        r.name for r in made[client]
    }:
        verdict = "inconclusive" if verdict == "resisted" else verdict
        reason += f" {client} is never drawn for {', '.join(sorted(unmade))}, so that was not audited."
    audit = Audit(
        canaries=trainings * size,
        trainings=trainings,
        epsilon_claimed=claimed,
        epsilon_lower_bound=found.epsilon_lower_bound,
        attacks=attacks,
        control=control,
    )
    return {"verdict": verdict, "reason": reason, "audit": audit}


def _judge(found: float, control: float, claimed: float | None) -> tuple[Verdict, str]:
    shown = f"With 95% confidence epsilon is at least {found:.2f}"
    shown += ", and the run claims none." if claimed is None else f", against the claimed {claimed:.3g}."
    if found > (claimed or 0):
        return "leaks", shown + (" The claim is false." if claimed else "")
    if claimed is None or control <= claimed:
        return "inconclusive", (
            f"{shown} Even without noise the audit shows only {control:.2f}, so it could not have caught a "
            "fault. More canaries raise that limit."
        )
    return "resisted", f"{shown} Without noise the audit shows {control:.2f}."


def _audit(
    program: Program, client: str, trainings: int, size: int, shown: Display, stage: str
) -> list[Guessing]:
    """The trainings have no record in common, so together they are one mechanism with the same epsilon."""
    ranks, members = defaultdict(list), []
    for training in range(trainings):
        shown.advance(stage, training, trainings)
        members.append(torch.rand(size) < 0.5)
        for attack, scores in _Training(program, client, size).scores(members[-1], training).items():
            ranks[attack].append(scores.argsort(stable=True).argsort() + torch.rand(size))
    shown.advance(stage, trainings, trainings)
    member, delta = torch.cat(members), program.config.privacy.delta * bool(program.budget)
    risk = _RISK / (len(_SHARES) * len(ranks))

    def guessings(attack: str) -> Iterator[Guessing]:
        ordered = member[torch.cat(ranks[attack]).argsort()]
        for shares in _SHARES:
            inside, outside = (int(share * len(member)) for share in shares)
            guesses, correct = (
                inside + outside,
                int(ordered.flip(0)[:inside].sum() + (~ordered[:outside]).sum()),
            )
            bound = lower_bound(len(member), guesses, correct, delta=delta, risk=risk)
            yield Guessing(name=attack, guesses=guesses, correct=correct, epsilon_lower_bound=bound)

    return [max(guessings(attack), key=lambda g: (g.epsilon_lower_bound, g.guesses)) for attack in ranks]


class _Training:
    """Random inputs with random labels, which are as unlike each other as records can be."""

    def __init__(self, program: Program, client: str, size: int) -> None:
        self._program, self._client, context = program, client, program.context
        tasks, lifetimes = context.curriculum.tasks, sorted(context.curriculum.lifetimes)
        lives = [lifetimes[place % len(lifetimes)] for place in range(size)]
        choices = (sorted(set.intersection(*(set(tasks[task]) for task in life))) for life in lives)
        labels = torch.tensor([own[int(torch.randint(len(own), ()))] for own in choices])
        self._takes_part = torch.tensor([[task in life for life in lives] for task in range(len(tasks))])
        x = torch.randn(size, *context.input_shape)
        if context.schema.kind == "image" and context.input_shape == context.schema.shape:
            x = (torch.rand_like(x) < _WHITE_PIXELS).float()
        if scale := program.scaling.initial_state():
            x, numeric = x.double(), len(scale["scale.std"])
            x[:, :numeric] = x[:, :numeric] * scale["scale.std"] + scale["scale.mean"]
        self._records, self._evidence = Records.of(x.numpy(), labels.numpy()), Evidence(labels)

    def scores(self, member: Tensor, seed: int) -> dict[str, Tensor]:
        program, records = self._program, self._records.subset(member.numpy())
        tasks = [np.flatnonzero(own[member].numpy()) for own in self._takes_part]
        shard = Shard(records, tasks, fingerprints(records, program.context.schema.classes))
        exchanges = [index for index, each in enumerate(program.rounds) if self._client in each.contributors]
        last = {program.exchanges[index].task: index for index in exchanges}
        for index, state, local in run_alone(program, self._client, shard, exchanges, seed, self._watched):
            if index == last[task := program.exchanges[index].task] and self._takes_part[task].any():
                self._score_model(task, state, local)
        return self._evidence.scores()

    def _inputs(self, task: int, state: State) -> tuple[Tensor, Tensor]:
        chosen = self._takes_part[task].nonzero()[:, 0]
        x, _ = replace(self._records.subset(chosen.numpy()), transform=standardiser(state)).read()
        return chosen, x.to(self._program.context.device)

    def _watched(self, index: int, state: State, data: PrivateData) -> PrivateData:
        exchange = self._program.exchanges[index]
        if self._program.steps(index) is self._program.scaling or not self._takes_part[exchange.task].any():
            return data
        chosen, x = self._inputs(exchange.task, state)
        fresh = ~self._takes_part[: exchange.task, chosen].any(0)
        return Watcher(data, self._evidence, chosen, fresh, x, sends_rows=exchange.sends_rows)

    @torch.no_grad()
    def _score_model(self, task: int, state: State, local: State) -> None:
        context, method = self._program.context, self._program.method
        model = method.predictor(task, state)
        if model is None:
            model = method.personal_predictor(task, state, local, self._program.clients.index(self._client))
        if model is not None:
            chosen, x = self._inputs(task, state)
            rows = context.positions(context.arrived(task))[self._evidence.labels[chosen]]
            self._evidence.add(
                "the trained model", chosen, model.eval()(x).log_softmax(1).gather(1, rows[:, None])[:, 0]
            )
