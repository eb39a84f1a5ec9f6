"""Scores the model that a task ended with, on the launcher's test records."""

from dataclasses import replace

import numpy as np
import torch

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.federation.scaling import standardiser
from secure_fcil.methods.interface import State
from secure_fcil.reporting.metrics import Score, score


def evaluate(program: Program, task: int, state: State, test: Records) -> Score:
    context = program.context
    arrived, classes = context.arrived(task), len(context.schema.classes)
    records = replace(test.subset(np.isin(test.labels, arrived)), transform=standardiser(state))
    total = score(np.empty((0, classes)), records.labels[:0], context.curriculum.tasks, task)
    with program.computing(task, "evaluation", side_by_side=len(program.clients)), torch.no_grad():
        model = program.method.predictor(task, state).eval()
        for part in records.split():
            logits = np.full((len(part), classes), -np.inf, np.float32)
            logits[:, arrived] = model(part.read()[0].to(context.device)).cpu().numpy()
            total += score(logits, part.labels, context.curriculum.tasks, task)
    return total
