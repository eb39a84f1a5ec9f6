"""What `prototypes` and `gradients` share: who can read which sums, and whose records are in them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attacks.finished import FinishedRun
from secure_fcil.methods.interface import State, entries

CIPHERTEXT = "The server has only ciphertext, and no key, so it has nothing to attack."


@dataclass(frozen=True)
class Summed:
    """The `uploads` of one exchange, from one client or added up, and the positions of the records in them.

    `client` is the contributor with the most records, and `specimen` is its own.
    """

    index: int
    uploads: State
    members: np.ndarray
    client: str
    specimen: State


def readable(run: FinishedRun, exchanges: Sequence[int], *, own: bool) -> dict[str, list[Summed]]:
    """By who reads them. With `own`, the one client's uploads, as they would be read with the key."""
    program = run.experiment.program
    singles = [
        Summed(index, entries(specimen, "upload/"), _members(run, client, index), client, specimen)
        for client in run.clients
        for index, specimen in run.specimens(client, exchanges).items()
    ]
    totals = []
    for index in exchanges:
        parts = [single for single in singles if single.index == index]
        if len(parts) == len(program.rounds[index].contributors):
            names = [name for name in parts[0].uploads if all(name in part.uploads for part in parts)]
            total = {
                name: sum((part.uploads[name] for part in parts[1:]), parts[0].uploads[name])
                for name in names
            }
            largest = max(parts, key=lambda part: len(part.members))
            members = np.concatenate([part.members for part in parts])
            totals.append(Summed(index, total, members, largest.client, largest.specimen))
    views = {"The server: one client's upload": singles, "The server: the total": totals}
    if own:
        reader = "The server, given the key by a client" if run.encrypted else "The server"
        views = {f"{reader}: the upload of {run.clients[0]}": singles}
    elif run.encrypted:
        views = {"A key holder: the total": totals}
    views = {name: [each for each in found if len(each.members)] for name, found in views.items()}
    return {name: found for name, found in views.items() if found}


def _members(run: FinishedRun, client: str, index: int) -> np.ndarray:
    exchange, hand = run.experiment.program.exchanges[index], run.hand(client)
    once = any(getattr(release, "once", False) for release in exchange.reads)
    earlier = np.concatenate([hand[0][:0], *hand[: exchange.task * once]])
    return np.setdiff1d(np.concatenate(hand[exchange.tasks_read]), earlier)
