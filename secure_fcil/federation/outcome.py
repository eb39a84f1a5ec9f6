"""From a finished run's scores and ledgers to its result."""

import platform
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import version
from operator import add

import numpy as np

from secure_fcil.errors import ConfigError
from secure_fcil.federation.client_store import open_store
from secure_fcil.federation.experiment import Experiment
from secure_fcil.federation.run_directory import RunDirectory
from secure_fcil.federation.shard import spent
from secure_fcil.privacy.ledger import refusals
from secure_fcil.reporting.metrics import Score, own_accuracy, split_forgetting, summarise
from secure_fcil.reporting.result import ClientResult, Result

_PACKAGES = ("secure-fcil", "torch", "numpy", "opacus", "tenseal", "cryptography", "grpcio")


@dataclass(frozen=True)
class Scores:
    """The global model's score after each task, and each client's own model's by task, if any."""

    shared: list[Score]
    personal: list[dict[int, Score]]


def make_result(
    experiment: Experiment, directory: RunDirectory, scores: Scores, traffic: tuple[int, int], seconds: float
) -> Result:
    program = experiment.program
    config, context, tasks = program.config, program.context, program.context.curriculum.tasks
    notes = list(experiment.notes)
    if config.data.validate_on_holdout:
        notes.append("Accuracy is on records held out of the training data, not on the test split.")
    if scores.shared:
        overall, by_client = scores.shared, [scores.shared] * len(program.clients)
    elif any(scores.personal):
        notes.append("There is no global model. Accuracy is the mean over the clients' own models.")
        by_client = [list(own.values()) for own in scores.personal]
        overall = [reduce(add, step) for step in zip(*by_client, strict=True)]
    else:
        raise ConfigError(f"{config.method.name} has no model to score. Define its `predictor`.")

    labels, classes = experiment.dataset.train.labels, context.schema.classes
    held = [
        np.bincount(labels[np.unique(np.concatenate(hand))], minlength=len(classes))
        for hand in experiment.hands
    ]
    clients = []
    for place, name in enumerate(program.clients):
        with open_store(directory.store(name), directory.run) as store:
            epsilon, dfil_spent = spent(program, name, store.database)
            if refused := refusals(store.database):
                notes.append(f"{name} left records at their epsilon cap out of {refused} releases.")
        personal = scores.personal[place].get(len(tasks) - 1) if scores.personal else None
        clients.append(
            ClientResult(
                name=name,
                records=list(map(len, experiment.hands[place])),
                epsilon=epsilon,
                dfil_spent=dfil_spent,
                own_accuracy=own_accuracy(scores.shared[-1], held[place]) if scores.shared else None,
                personal_accuracy=own_accuracy(personal, held[place]) if personal else None,
            )
        )
    noised = [client.dfil_spent for client in clients if client.dfil_spent is not None]
    if 0 < len(noised) < len(clients):
        notes.append(
            "Only the clients in privacy.dfil_by_client added dFIL noise. Nothing bounds the others."
        )
    local, elsewhere = split_forgetting(by_client, tasks, [np.flatnonzero(own).tolist() for own in held])
    return Result(
        **summarise(overall, tasks).model_dump(),
        method=config.method.name,
        local_forgetting=local,
        global_forgetting=elsewhere,
        epsilon=max(client.epsilon or 0.0 for client in clients) if program.budget else None,
        delta=config.privacy.delta if program.budget else None,
        dfil_spent=max(noised) if len(noised) == len(clients) else None,
        encrypted=config.privacy.encryption,
        bytes_up=traffic[0],
        bytes_down=traffic[1],
        seconds=seconds,
        tasks=[[classes[label] for label in task] for task in tasks],
        public=experiment.public,
        notes=notes,
        clients=clients,
        config=config.model_dump(mode="json"),
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    )
