"""`gradients`, for GLFC and LGA: the gradients of single records that clients send to the proxy."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from attacks.attackers.updates import Objective, matching_inputs
from attacks.findings import conclude
from attacks.finished import FinishedRun, nothing_kept
from attacks.options import Options
from secure_fcil.federation.program import Program
from secure_fcil.methods.proxy import GRADIENTS, Proxied
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import Finding

_MOST_VICTIMS, _CONTROLS = 100, 8
_PROXY_STEPS = 300


def exchanges(program: Program) -> list[int]:
    return [index for index, exchange in enumerate(program.exchanges) if GRADIENTS in exchange.uploads]


def attack_run(run: FinishedRun, indices: Sequence[int], options: Options, shown: Display) -> Finding:
    program, sent = run.experiment.program, dict[int, torch.Tensor]()
    proxied = cast(Proxied, program.method)
    encoder = proxied.encoder(program.exchanges[indices[0]].task)
    indices = [i for i in indices if proxied.encoder(program.exchanges[i].task).size == encoder.size]
    for client in run.clients:
        own = np.unique(np.concatenate(run.hand(client)))
        for specimen in run.specimens(client, indices).values():
            sent |= dict(zip(own[specimen["places"].numpy()].tolist(), specimen[GRADIENTS], strict=True))
    if not sent:
        raise nothing_kept("gradients for the proxy")
    victims = np.array(list(sent))[torch.randperm(len(sent))[: min(options.victims, _MOST_VICTIMS)].numpy()]
    gradients = torch.stack([sent[victim] for victim in victims.tolist()]).to(program.context.device)
    drawn = run.cast(victims, np.array(list(sent)), options)
    objective = Objective(
        list(encoder.network.parameters()),
        lambda x, y: cross_entropy(encoder.network(x), y, reduction="none"),
        run.from_inputs(nn.Identity()),
        range(encoder.classes),
    )

    def matched(gradients: torch.Tensor, stage: str) -> torch.Tensor:
        found: list[torch.Tensor] = []
        for gradient, label in zip(gradients, encoder.labels(gradients).split(1), strict=True):
            shown.advance(stage, len(found), len(gradients))
            found.append(matching_inputs(objective, gradient, label, drawn.prior, options.effort / 4))
        shown.advance(stage, len(found), len(gradients))
        return torch.cat(found)

    guesses = {"gradient matching": matched(gradients, "The proxy's gradients")}
    if run.experiment.ahead is None:
        guesses["the proxy's own"] = drawn.prior.clamped(encoder.invert(gradients, _PROXY_STEPS))
    control = drawn.scorer.of_decoys(torch.arange(min(_CONTROLS, len(drawn.spare))))
    with torch.no_grad():
        clean = encoder.gradients(objective.encode(control.victims), drawn.spare[:_CONTROLS])
    controls = [control.score("no noise", matched(clean, "Their control"))]
    chance = drawn.prior.centres(labels := encoder.labels(gradients))
    view = "The proxy: the gradient of one record of each class"
    found = conclude(view, drawn.scorer, drawn.prior, guesses, chance, controls, options)
    true = torch.from_numpy(run.experiment.dataset.train.labels[victims])
    return found.model_copy(update={"labels_recovered": float((labels.cpu() == true).float().mean())})
