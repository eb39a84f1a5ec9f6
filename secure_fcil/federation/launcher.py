"""Runs a whole federation on this machine, scores each task as it ends, and writes the result."""

import platform
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from secure_fcil.federation.client import Member
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.engines import Engine
from secure_fcil.federation.evaluation import evaluate
from secure_fcil.federation.experiment import Experiment
from secure_fcil.federation.run_directory import RunDirectory, open_run
from secure_fcil.federation.server import Server
from secure_fcil.privacy.ledger import Ledger
from secure_fcil.privacy.seal import make_seal
from secure_fcil.progress import Display
from secure_fcil.reporting.formats import percent
from secure_fcil.reporting.metrics import Score, summarise
from secure_fcil.reporting.result import ClientResult, Result

_PACKAGES = ("secure-fcil", "torch", "numpy", "opacus", "tenseal", "cryptography", "grpcio")


def launch(experiment: Experiment, out: Path, engine: Engine, shown: Display, started: float) -> Result:
    """Start the run in `out`, resume it, or load its result. `started` is a `time.monotonic()`."""
    program = experiment.program
    for note in (*experiment.dataset.notes, *experiment.notes):
        shown.say(f"Note: {note}")
    shards = experiment.shards(shown)
    with open_run(out, program.config, experiment.digests(), program.clients) as directory:
        if directory.finished:
            shown.say("This run has already finished.")
            return Result.load(out)
        key = directory.key()
        members = [
            Member(name, shard, key, directory.run, directory.store(name))
            for name, shard in zip(program.clients, shards, strict=True)
        ]
        scores = _run(experiment, directory, members, engine, shown)
        result = _result(experiment, directory, scores, engine.traffic, time.monotonic() - started)
        result.save(out)
    return result


def _run(
    experiment: Experiment, directory: RunDirectory, members: list[Member], engine: Engine, shown: Display
) -> list[Score]:
    program, key = experiment.program, members[0].key
    tasks, test = program.context.curriculum.tasks, experiment.dataset.test
    test = test.subset(np.isin(test.labels, program.context.arrived(len(tasks) - 1)))
    test = experiment.inputs(test, "test", shown)
    seal = make_seal(key, directory.run, len(members))
    charter = program.charter(directory.run, seal.key_id)
    aggregate = None if key else program.aggregate_in_the_clear
    how = engine.start(partial(Server, charter, directory.checkpoints, aggregate), program, members)
    blind = "The server adds ciphertexts and has no key." if key else "Encryption is off."
    shown.say(f"Running {program.config.method.name}: {how}. {blind}")

    scores: list[Score] = []
    for done in engine.progress():
        upcoming = program.rounds[done].label if done < len(program.rounds) else ""
        shown.advance("Exchanges", done, len(program.rounds), upcoming)
        closed = sum(past.closes_task is not None for past in program.rounds[:done])
        for task in range(len(scores), closed):
            stored = directory.checkpoints.after_task(task)
            state = program.open_state(stored.exchange, stored.state, seal)
            scores.append(evaluate(program, task, state, test))
            accuracy = percent(summarise(scores, tasks).last_accuracy)
            classes = len(program.context.arrived(task))
            shown.say(f"Task {task + 1} of {len(tasks)}: {accuracy} on the {classes} classes seen so far")
    return scores


def _result(
    experiment: Experiment,
    directory: RunDirectory,
    scores: list[Score],
    traffic: tuple[int, int],
    seconds: float,
) -> Result:
    program = experiment.program
    config, context, budget = program.config, program.context, program.budget
    notes, clients = list(experiment.notes), []
    if config.data.validate_on_holdout:
        notes.append("Accuracy is on records held out of the training data, not on the test split.")
    for name, hand in zip(program.clients, experiment.hands, strict=True):
        epsilon = None
        if budget:
            with open_store(directory.store(name), directory.run) as store:
                ledger = Ledger(store.database, budget)
                epsilon = ledger.epsilon()
                if refused := ledger.refusals():
                    notes.append(f"{name} left records at their epsilon cap out of {refused} releases.")
        clients.append(ClientResult(name=name, records=list(map(len, hand)), epsilon=epsilon))
    return Result(
        **summarise(scores, context.curriculum.tasks).model_dump(),
        method=config.method.name,
        epsilon=max(client.epsilon or 0.0 for client in clients) if budget else None,
        delta=budget.delta if budget else None,
        dfil_spent=None,
        encrypted=config.privacy.encryption,
        bytes_up=traffic[0],
        bytes_down=traffic[1],
        seconds=seconds,
        tasks=[[context.schema.classes[label] for label in task] for task in context.curriculum.tasks],
        public=experiment.public,
        notes=notes,
        clients=clients,
        config=config.model_dump(mode="json"),
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    )
