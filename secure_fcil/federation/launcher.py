"""Runs a whole federation on this machine, scores each task as it ends, and writes the result."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from secure_fcil.federation.client import Member
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.crew import Crew
from secure_fcil.federation.engines import Engine
from secure_fcil.federation.evaluation import evaluate
from secure_fcil.federation.experiment import Experiment
from secure_fcil.federation.outcome import Scores, make_result
from secure_fcil.federation.reopening import state_after
from secure_fcil.federation.run_directory import RunDirectory, open_run
from secure_fcil.federation.server import Server
from secure_fcil.privacy.seal import make_seal
from secure_fcil.progress import Display
from secure_fcil.reporting.formats import percent
from secure_fcil.reporting.metrics import summarise
from secure_fcil.reporting.result import Result
from secure_fcil.transport.codec import from_blocks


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
        members = [
            Member(name, shard, directory.store(name))
            for name, shard in zip(program.clients, shards, strict=True)
        ]
        scores = _run(experiment, directory, members, engine, shown)
        result = make_result(experiment, directory, scores, engine.traffic, time.monotonic() - started)
        result.save(out)
    return result


def _run(
    experiment: Experiment, directory: RunDirectory, members: list[Member], engine: Engine, shown: Display
) -> Scores:
    program, key = experiment.program, directory.key()
    tasks, test = program.context.curriculum.tasks, experiment.dataset.test
    test = test.subset(np.isin(test.labels, program.context.arrived(len(tasks) - 1)))
    test = experiment.inputs(test, "test", shown)
    seal = make_seal(key, directory.run, len(members))
    charter = program.charter(directory.run, seal.key_id)
    aggregate = None if key else program.aggregate_in_the_clear
    make_server = partial(Server, charter, directory.checkpoints, aggregate)
    how = engine.start(make_server, Crew(program, directory.run, key, members), directory.path)
    blind = "The server adds ciphertexts and has no key." if key else "The server reads the uploads."
    shown.say(f"Running {program.config.method.name}: {how}. {blind}")

    scores, scored = Scores([], []), 0
    for done in engine.progress():
        upcoming = program.rounds[done].label if done < len(program.rounds) else ""
        shown.advance("Exchanges", done, len(program.rounds), upcoming)
        closed = sum(past.closes_task is not None for past in program.rounds[:done])
        for task in range(scored, scored := closed):
            if found := evaluate(program, task, state_after(program, directory, task), test):
                scores.shared.append(found)
                accuracy = percent(summarise(scores.shared, tasks).last_accuracy)
                classes = len(program.context.arrived(task))
                shown.say(f"Task {task + 1} of {len(tasks)}: {accuracy} on the {classes} classes seen so far")
    for place, member in enumerate(members if program.method.personalised else ()):
        scores.personal.append({})
        with open_store(member.store, directory.run) as store:
            # Beside a global model, only the last personal one is reported.
            for task in range(len(tasks) - 1 if scores.shared else 0, len(tasks)):
                local = from_blocks(blocks) if (blocks := store.personal_after(task)) else {}
                if found := evaluate(
                    program, task, state_after(program, directory, task), test, (local, place)
                ):
                    scores.personal[-1][task] = found
        shown.advance("Scoring the clients' own models", place + 1, len(members))
    return scores
