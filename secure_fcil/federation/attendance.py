"""Who an exchange is still waiting for. Being slow is not being dead: only silence or a deadline is."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

from secure_fcil.federation.charter import Charter
from secure_fcil.federation.checkpoints import Snapshot
from secure_fcil.transport.v1.federation_pb2 import Standing


class Attendance:
    """`tasks` is how many each client had when it last joined. The server's lock guards all of this."""

    def __init__(self, tasks: Mapping[str, int]) -> None:
        self.tasks = dict(tasks)
        self._heard: dict[str, float] = {}
        self._started = time.monotonic()

    def open(self, charter: Charter, snapshot: Snapshot) -> None:
        self._charter, self._exchange, self._absent = charter, snapshot.exchange, snapshot.absent
        self._task = charter.task_of(self._exchange)
        asked = charter.contributors(self._exchange) if self._task < len(charter.ends) else ()
        self.answered = set(snapshot.contributors)
        self.missing = set(asked) - self.answered
        self._opened = time.monotonic()

    def amend(self, charter: Charter) -> None:
        if charter.key_id != self._charter.key_id:
            self.tasks.clear()  # A new key reaches the sites hours apart.
        self._charter = charter

    def heard(self, client: str) -> None:
        self._heard[client] = time.monotonic()

    def silent(self, client: str) -> bool:
        rules = self._charter.rules
        return bool(rules and time.monotonic() - self._heard.get(client, self._started) > rules.silence)

    def asked(self, client: str) -> bool:
        return client in self.missing or client in self.answered

    def has_task(self, client: str) -> bool:
        return self.tasks.get(client, 0) > self._task

    def _patience_ends(self, client: str) -> float:
        if (rules := self._charter.rules) is None:
            return math.inf
        if self.has_task(client):
            end = self._heard.get(client, self._started) + rules.silence
        elif client in self._absent:
            end = self._started + rules.silence
        else:
            # Sites start, and add a task, hours apart. One that is passed over loses its part in the task.
            end = self._opened + rules.gather
        return min(end, self._opened + (rules.deadline or math.inf))

    def count(self, client: str) -> None:
        self.missing.remove(client)
        self.answered.add(client)

    @property
    def awaited(self) -> set[str]:
        """Short of the quorum, everyone is."""
        if len(self.answered) < self._charter.quorum(self._exchange):
            return self.missing
        now = time.monotonic()
        return {client for client in self.missing if now < self._patience_ends(client)}

    def record(self, before: Snapshot, after: Snapshot) -> Snapshot:
        """`after`, with who took part in the exchange that `before` started."""
        if self._charter.rules is None:
            return after
        counted = dict(before.counted)
        for client in self.answered:
            counts = [*counted.get(client, ()), *[0] * (self._task + 1)][: self._task + 1]
            counted[client] = [*counts[:-1], counts[-1] + 1]
        # For a task that is added later, everyone is awaited anew.
        absent = [] if after.exchange == len(self._charter.rounds) else sorted(self.missing)
        return replace(after, absent=absent, tasks=dict(self.tasks), counted=counted)

    def standing(self, client: str, state: str, *, awaited: bool) -> Standing:
        now = time.monotonic()
        return Standing(
            name=client,
            state=state,
            silent_seconds=now - self._heard[client] if client in self._heard else None,
            awaited_seconds=now - self._opened if awaited else None,
        )

    def doing(self, client: str) -> str:
        """What a member whose upload is not in is known to be doing."""
        if client not in self._heard:
            return "has not connected"
        if self.silent(client):
            return "silent"
        if client not in self.tasks:
            return "has not joined"
        return "working" if self.has_task(client) else "lacks this task: run add-task there"
