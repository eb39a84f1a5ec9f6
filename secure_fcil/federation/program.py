"""A run's public plan: every exchange, who takes part, the noise, and the steps that follow from them."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, PrivacyError, UploadError
from secure_fcil.federation.charter import Charter, Round
from secure_fcil.federation.checkpoints import Snapshot
from secure_fcil.federation.compute import cores, reproducible
from secure_fcil.federation.scaling import Scaling
from secure_fcil.methods.interface import Exchange, Method, State, Totals
from secure_fcil.privacy import ckks
from secure_fcil.privacy.calibration import Budget, Life, calibrate
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.releases import Statistic
from secure_fcil.privacy.seal import PlainSeal, Seal
from secure_fcil.transport.codec import from_blocks, to_blocks


class Program:
    """Each party derives the same program from its own configuration. It holds no records and no key."""

    def __init__(self, config: Config, method: Method[Any]) -> None:
        self.config = config
        self.method = method
        self.context = method.context
        _check_protections(config, method)
        self.clients = tuple(f"client-{number}" for number in range(1, config.split.clients + 1))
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
            layout=Layout(dict(exchange.uploads), ckks.digit_bits(len(self.clients))),
            contributors=frozenset(contributors),
            closes_task=exchange.task if last else None,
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
                    if exchange.task
                    in (tasks[:1] if isinstance(release, Statistic) and release.once else tasks)
                )

    def charter(self, run: str, key_id: bytes) -> Charter:
        config, context = self.config, self.context
        terms = {
            "seed": config.seed,
            "classes and columns": (context.schema, config.data.scale),
            "tasks": context.curriculum.tasks,
            "model": config.model,
            "method": (config.method.name, self.method.settings),
            "privacy": config.privacy,
            "uploads": [(r.layout.pieces, sorted(r.contributors)) for r in self.rounds],
        }
        digests = {part: hashlib.sha256(repr(value).encode()).hexdigest() for part, value in terms.items()}
        return Charter(run, self.clients, digests, key_id, self.rounds, config.federation.timeout)

    def steps(self, index: int) -> Scaling | Method[Any]:
        return self.scaling if index < self._scaling_exchanges else self.method

    def computing(self, *seed: object, side_by_side: int = 1) -> AbstractContextManager[None]:
        threads = self.config.federation.threads or max(1, cores() // side_by_side)
        return reproducible(self.config.seed, *seed, threads=threads, device=self.context.device)

    def open_state(self, snapshot: Snapshot, seal: Seal) -> State:
        """The state that the snapshot's exchange starts from, with the carry if the snapshot has it."""
        if snapshot.exchange == 0:
            with self.computing("initial state"):
                return self.scaling.initial_state() | self.method.initial_state()
        state = from_blocks(seal.open_state(snapshot.state, snapshot.exchange, "state"))
        return state | self.open_carry(snapshot, seal) if snapshot.carry else state

    def open_carry(self, snapshot: Snapshot, seal: Seal) -> State:
        return from_blocks(seal.open_state(snapshot.carry, snapshot.exchange, "carry"))

    def next_state(self, index: int, state: State, sums: State) -> State:
        exchange, current = self.exchanges[index], self.rounds[index]
        contributors = len(current.contributors)
        noise_std = {
            release.name: self.budget.noise_std(release) * contributors**0.5 if self.budget else 0.0
            for release in exchange.reads
            if isinstance(release, Statistic)
        }
        with self.computing(index, "aggregate"):
            changes = self.steps(index).aggregate(exchange, state, Totals(sums, contributors, noise_std))
            for name, value in changes.items():
                if value.is_floating_point() and not value.sum().isfinite():
                    raise UploadError(
                        f"In {current.label}, {name!r} stopped being finite. It was not stored."
                    )
        return state | changes

    def aggregate(
        self, index: int, state: State, total: Sequence[np.ndarray], seal: Seal
    ) -> tuple[list[bytes], list[bytes]]:
        """The sealed next state and carry. A key holder runs this, or the server if encryption is off."""
        decoded = self.rounds[index].layout.decode(total)
        state = self.next_state(
            index, state, {name: torch.from_numpy(sums) for name, sums in decoded.items()}
        )
        carry = {name: state.pop(name) for name in self.method.aggregator_only & state.keys()}
        return (
            seal.seal_state(to_blocks(state), index + 1, "state"),
            seal.seal_state(to_blocks(carry), index + 1, "carry"),
        )

    def aggregate_in_the_clear(
        self, snapshot: Snapshot, total: Sequence[np.ndarray]
    ) -> tuple[list[bytes], list[bytes]]:
        seal = PlainSeal()
        return self.aggregate(snapshot.exchange, self.open_state(snapshot, seal), total, seal)


def _check_protections(config: Config, method: Method[Any]) -> None:
    privacy = config.privacy
    asked = {
        "encryption": (privacy.encryption, "privacy.encryption = false"),
        "dp": (privacy.epsilon, 'privacy.epsilon = "off"'),
        "dfil": (privacy.dfil, 'privacy.dfil = "off"'),
    }
    for protection, (on, off) in asked.items():
        if on and protection not in method.protections:
            raise PrivacyError(
                f"{config.method.name} has no upload that {protection!r} would protect; it supports "
                f"{', '.join(sorted(method.protections)) or 'none'}. Set {off}, or choose another method."
            )
