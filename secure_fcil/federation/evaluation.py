"""Scores the model that a task ended with, on the launcher's test records."""

from dataclasses import replace

import numpy as np
import torch

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.scaling import standardiser
from secure_fcil.methods.interface import State
from secure_fcil.reporting.metrics import Score, score


def evaluate(
    program: Program, task: int, state: State, test: Records, own: tuple[State, int] | None = None
) -> Score | None:
    """The global model's score or, given a client's local state and place, its own model's."""
    context, method = program.context, program.method
    arrived, classes = context.arrived(task), len(context.schema.classes)
    records = replace(test.subset(np.isin(test.labels, arrived)), transform=standardiser(state))
    total = score(np.empty((0, classes)), records.labels[:0], context.curriculum.tasks, task)
    # Clients are scored after the run, when the cores are free.
    side_by_side = 1 if own else len(program.clients)
    with program.computing(task, "evaluation", side_by_side=side_by_side), torch.no_grad():
        model = method.personal_predictor(task, state, *own) if own else method.predictor(task, state)
        if model is None:
            return None
        model.eval()
        for part in records.split():
            logits = np.full((len(part), classes), -np.inf, np.float32)
            logits[:, arrived] = model(part.read()[0].to(context.device)).cpu().numpy()
            total += score(logits, part.labels, context.curriculum.tasks, task)
    return total
