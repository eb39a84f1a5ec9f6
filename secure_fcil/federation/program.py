"""A run's public plan: every exchange, who takes part, the noise, and the steps that follow from them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, UploadError
from secure_fcil.federation.charter import Charter, Round, task_term
from secure_fcil.federation.checkpoints import Snapshot
from secure_fcil.federation.compute import reproducible, thread_share
from secure_fcil.federation.policy import fitted
from secure_fcil.federation.scaling import Scaling
from secure_fcil.methods.interface import Exchange, Method, State, Totals
from secure_fcil.privacy import ckks
from secure_fcil.privacy.calibration import Budget, Life, calibrate
from secure_fcil.privacy.fisher_ledger import FisherBudget
from secure_fcil.privacy.fixed_point import Layout, Sum
from secure_fcil.privacy.releases import Encodings, Statistic
from secure_fcil.privacy.rows import Each, EachLayout, RowsLayout
from secure_fcil.privacy.seal import PlainSeal, Seal
from secure_fcil.transport.codec import from_blocks, to_blocks


class Program:
    """Each party derives the same program from its own configuration. It holds no records and no key."""

    def __init__(self, config: Config, method: Method[Any], clients: Sequence[str] | None = None) -> None:
        self.method = method
        self.context = method.context
        self.clients = tuple(clients or (f"client-{n}" for n in range(1, self.context.clients + 1)))
        self.scaling = Scaling(self.context.schema, config.data.scale, self.context.private)
        self.exchanges = self.scaling.plan()
        self._scaling_exchanges = len(self.exchanges)
        for task in range(len(self.context.curriculum.tasks)):
            planned = method.plan(task)
            if not planned or any(exchange.task != task or not exchange.uploads for exchange in planned):
                raise ConfigError(
                    f"{config.method.name} must plan exchanges with uploads for task {task + 1}."
                )
            self.exchanges += planned
        self.config = config = fitted(config, method, self.exchanges, self.clients)
        self.rounds = tuple(self._round(index, exchange) for index, exchange in enumerate(self.exchanges))
        self.budget: Budget | None = None
        if (privacy := config.privacy).epsilon is not None:
            self.budget = calibrate(
                self.lives(),
                epsilon=privacy.epsilon,
                delta=privacy.delta,
                public_counts=privacy.public_counts,
            )

    def _round(self, index: int, exchange: Exchange) -> Round:
        contributors = self.clients
        if exchange.sampled and (size := self.config.federation.clients_per_round):
            order = np.random.default_rng([self.config.seed, index]).permutation(len(self.clients))
            contributors = tuple(self.clients[client] for client in order[:size])
        last = index + 1 == len(self.exchanges) or self.exchanges[index + 1].task != exchange.task
        return Round(
            label=f"task {exchange.task + 1}, {exchange.name}",
            layout=self._layout(exchange),
            contributors=frozenset(contributors),
            closes_task=exchange.task if last else None,
        )

    def _layout(self, exchange: Exchange) -> Layout | RowsLayout:
        uploads: Mapping[str, Any] = exchange.uploads
        kinds = set(map(type, uploads.values()))
        if len(kinds) > 1:
            raise ConfigError(
                f"The exchange {exchange.name!r} mixes sums and rows. Plan one for each kind of upload."
            )
        if kinds == {Sum}:
            return Layout(dict(uploads), ckks.digit_bits(self.context.clients))
        return (
            EachLayout(dict(uploads), 1)
            if kinds == {Each}
            else RowsLayout(dict(uploads), self.context.max_records)
        )

    @cached_property
    def encodings_in_a_life(self) -> int:
        counts = (
            sum(n for release, n in life.items() if isinstance(release, Encodings)) for life in self.lives()
        )
        return max(1, *counts)

    def fisher_budget(self, client: str) -> FisherBudget | None:
        privacy = self.config.privacy
        if (dfil := privacy.dfil_by_client.get(client, privacy.dfil)) is None:
            return None
        releases = self.encodings_in_a_life
        return FisherBudget(
            dfil / releases if privacy.dfil_scope == "run" else dfil, releases, privacy.dfil_statistic
        )

    def lives(self) -> Iterator[Life]:
        """Every way in which a record of some client can pass through the run."""
        sampling = self.config.federation.clients_per_round is not None
        for client in self.clients if sampling else self.clients[:1]:
            taken = [e for e, r in zip(self.exchanges, self.rounds, strict=True) if client in r.contributors]
            for tasks in self.context.curriculum.lifetimes:
                yield Counter(
                    release
                    for exchange in taken
                    for release in exchange.reads
                    if exchange.reaches(
                        tasks, once=isinstance(release, Statistic | Encodings) and release.once
                    )
                )

    def charter(self, run: str, key_id: bytes) -> Charter:
        config, context = self.config, self.context
        terms: dict[str, object] = {
            "seed": config.seed,
            "image size or columns": (replace(context.schema, classes=()), sorted(config.data.scale.items())),
            "model": config.model,
            "method": (config.method.name, self.method.settings),
            # dFIL is each client's own choice, and no other party's step depends on it.
            "privacy": config.privacy.model_dump(include={"encryption", "epsilon", "delta", "public_counts"}),
            "planned sizes": (context.clients, context.planned_classes, context.planned_tasks),
            "federation": (context.max_records, config.federation.clients_per_round),
        }
        layouts = defaultdict(list)
        for exchange, current in zip(self.exchanges, self.rounds, strict=True):
            layouts[exchange.task].append(current.layout)
        for task, labels in enumerate(context.curriculum.tasks):
            names = [context.schema.classes[label] for label in labels]
            terms[task_term(task)] = (labels, names, layouts[task])
        digests = {part: hashlib.sha256(repr(value).encode()).hexdigest() for part, value in terms.items()}
        return Charter(
            run, self.clients, context.clients, digests, key_id, self.rounds, config.federation.timeout
        )

    def steps(self, index: int) -> Scaling | Method[Any]:
        return self.scaling if index < self._scaling_exchanges else self.method

    def computing(self, *seed: object, side_by_side: int = 1) -> AbstractContextManager[None]:
        threads = self.config.federation.threads or thread_share(side_by_side)
        return reproducible(self.config.seed, *seed, threads=threads, device=self.context.device)

    def open_state(self, exchange: int, blocks: Iterable[bytes], seal: Seal, part: str = "state") -> State:
        """The "state" that an exchange starts from, or its "carry", which only the aggregate step reads."""
        if exchange:
            return from_blocks(seal.open_state(blocks, exchange, part))
        return self.initial_state() if part == "state" else {}

    def initial_state(self) -> State:
        with self.computing("initial state"):
            return self.scaling.initial_state() | self.method.initial_state()

    def next_state(
        self,
        index: int,
        state: State,
        sums: Callable[[str], Tensor],
        rows: Mapping[int, State] | None = None,
        contributors: int | None = None,
    ) -> State:
        exchange, current = self.exchanges[index], self.rounds[index]
        contributors = contributors or len(current.contributors)
        noise_std = {
            release.name: self.budget.noise_std(release) * contributors**0.5 if self.budget else 0.0
            for release in exchange.reads
            if isinstance(release, Statistic)
        }
        with self.computing(index, "aggregate"):
            changes = self.steps(index).aggregate(
                exchange, state, Totals(sums, contributors, noise_std, rows or {})
            )
            for name, value in changes.items():
                if value.is_floating_point() and not value.float().sum().isfinite():
                    raise UploadError(
                        f"In {current.label}, {name!r} stopped being finite. It was not stored."
                    )
        return state | changes

    def aggregate(
        self, index: int, state: State, total: Sequence[Any], contributors: int, seal: Seal
    ) -> tuple[list[bytes], list[bytes]]:
        """The sealed next state and carry. A key holder runs this, or the server if encryption is off."""
        layout = self.rounds[index].layout
        if isinstance(layout, Layout):
            state = self.next_state(
                index, state, lambda name: torch.from_numpy(layout.decode(total, name)), None, contributors
            )
        else:
            tables = dict(total)
            rows = {
                place: {name: torch.from_numpy(values) for name, values in tables[client].items()}
                for place, client in enumerate(self.clients)
                if client in tables
            }
            state = self.next_state(index, state, State().__getitem__, rows, contributors)
        carry = {name: state.pop(name) for name in self.method.aggregator_only & state.keys()}
        return (
            seal.seal_state(to_blocks(state), index + 1, "state"),
            seal.seal_state(to_blocks(carry), index + 1, "carry"),
        )

    def aggregate_in_the_clear(
        self, snapshot: Snapshot, total: Sequence[Any], contributors: int
    ) -> tuple[list[bytes], list[bytes]]:
        seal = PlainSeal()
        index = snapshot.exchange
        state = self.open_state(index, snapshot.state, seal) | self.open_state(
            index, snapshot.carry, seal, "carry"
        )
        return self.aggregate(index, state, total, contributors, seal)
