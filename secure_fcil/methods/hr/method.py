"""HR's exchanges: a census, class means for the centroids, rounds of training, then the clients' memory."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import nn

from secure_fcil.errors import ConfigError
from secure_fcil.methods import averaging, class_sums
from secure_fcil.methods.classifier import trained_weights
from secure_fcil.methods.features import grown
from secure_fcil.methods.hr.centroids import aligned_weight, place
from secure_fcil.methods.hr.losses import Nearness, Objective
from secure_fcil.methods.hr.memory import Memory, exemplar_bytes, store
from secure_fcil.methods.hr.replay import Examples, Past, recoded
from secure_fcil.methods.hr.space import Space
from secure_fcil.methods.interface import Context, Exchange, Method, State, Totals
from secure_fcil.methods.settings.hr import HrSettings
from secure_fcil.models.autoencoders import Autoencoder, Decoder
from secure_fcil.privacy.releases import Encodings, PrivateData, Sgd, Training

CENTROIDS = "centroids"
_MEMORY = "memory"
_TEACHER = "teacher."
_HELD = "records by class"
_SUMS = class_sums.class_sum_release(share=0.5)


class HybridRehearsal(Method[HrSettings]):
    Settings = HrSettings
    summary = "An autoencoder that replays old classes from stored codes and from class centroids."
    protections = frozenset({"encryption", "dp", "dfil"})

    def __init__(self, settings: HrSettings, context: Context) -> None:
        self.space = Space(context)
        latent = settings.latent or self.space.default_latent()
        exemplars = "none" if context.private else settings.exemplars
        super().__init__(settings.model_copy(update={"latent": latent, "exemplars": exemplars}), context)
        size = exemplar_bytes(self.space.width if exemplars == "raw" else latent)
        self._capacity = settings.memory_bytes // size
        classes = len(context.arrived(len(context.curriculum.tasks) - 1))
        if exemplars != "none" and self._capacity < classes:
            raise ConfigError(
                f"method.memory_bytes = {settings.memory_bytes} cannot hold one exemplar of {size} bytes for "
                f'each of {classes} classes. Raise it to {size * classes}, or set method.exemplars = "none".'
            )
        self._training = averaging.training("autoencoder", settings, self._pace(), context, share=0.49)

    def _pace(self) -> averaging.Pace:
        """Pixels and a few classes put much variance in few directions, which shortens a stable step."""
        plain = 0.03 if self.space.pixels else max(0.03, averaging.head_pace(self.context).plain)
        return averaging.Pace(plain if self.context.backbone.frozen else 0.015, 0.05, 0.001)

    def autoencoder(self, state: State) -> Autoencoder:
        """The global model. `space` turns inputs into the examples that it takes and rebuilds."""
        return self.space.autoencoder(self.settings, state)

    def encoder(self, state: State) -> nn.Module:
        """Inputs to what a client stores of them, before any dFIL noise."""
        coding = [] if self.settings.exemplars == "raw" else [self.autoencoder(state)]
        return nn.Sequential(self.space, *coding).eval()

    def codec(self, task: int, state: State) -> tuple[nn.Module, nn.Module | None]:
        rebuilds_inputs = self.space.shape == self.context.input_shape and self.settings.exemplars == "latent"
        return self.encoder(state), Decoder(self.autoencoder(state)) if rebuilds_inputs else None

    def initial_state(self) -> State:
        weights = trained_weights(self.context, model := self.autoencoder({}))
        weights.pop("centre", None)
        return weights | {CENTROIDS: torch.zeros(0, model.mean.out_features)}

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(value.shape) for name, value in self.initial_state().items() if name != CENTROIDS}

    def plan(self, task: int) -> list[Exchange]:
        context, settings = self.context, self.settings
        exchanges = [
            averaging.census(context, task),
            Exchange(CENTROIDS, task, class_sums.class_sum_upload(context, task, self.space.width), (_SUMS,)),
            *self._rounds(task),
        ]
        if settings.exemplars == "none":
            return exchanges
        # Codes need the task's final encoder, hence an exchange of their own. It uploads a constant.
        return [*exchanges, averaging.silent(_MEMORY, task, self._encodings(task))]

    def _rounds(self, task: int) -> list[Exchange]:
        settings, training = self.settings, self._training
        rounds = averaging.rounds(task, self._shapes, training, settings.rounds)
        if not isinstance(training, Sgd):
            return rounds  # They share one release, and so one share of the budget.
        training = replace(training, max_gradient_norm=settings.max_gradient_norm)
        decays = (settings.learning_rate_decay ** (n / max(1, len(rounds) - 1)) for n in range(len(rounds)))
        return [
            replace(exchange, reads=(replace(training, learning_rate=training.learning_rate * decay),))
            for exchange, decay in zip(rounds, decays, strict=True)
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        task = exchange.task
        if exchange.name == averaging.CENSUS:
            local.update({_TEACHER + name: state[name] for name in self._shapes})
            return averaging.count_records(data, local)
        if exchange.name == CENTROIDS:
            upload = class_sums.sum_by_class(
                data, _SUMS, self.space.bounded, self.context.curriculum.tasks[task]
            )
            local[_HELD] = grown(local.get(_HELD, torch.zeros(0)), len(self.context.arrived(task)))
            # Under DP a client cannot tell which classes it holds, so it replays all from their centroids.
            if not self.context.private:
                local[_HELD][self.context.rows(task)] += class_sums.ClassSums.of(upload).counts
            return upload
        if exchange.name == _MEMORY:
            self._remember(task, state, data, local)
            return averaging.done()
        return averaging.weighted_update(exchange, state, self._train(exchange, state, data, local), local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == averaging.CENSUS:
            return {"records": totals["records"]}
        if exchange.name == CENTROIDS:
            sums = class_sums.add_class_sums(self.context, exchange.task, state, totals)
            return sums | self._place(state | sums)
        return {} if exchange.name == _MEMORY else averaging.averaged(exchange, state, totals)

    def predictor(self, task: int, state: State) -> nn.Module:
        return nn.Sequential(self.space, self.autoencoder(state), self._nearness(state))

    def _nearness(self, state: State) -> Nearness:
        return Nearness(state[CENTROIDS].to(self.context.device), self.settings.spacing)

    def _per_class(self, task: int) -> int:
        return min(self._capacity // len(self.context.arrived(task)), self.settings.exemplars_per_class)

    def _encodings(self, task: int) -> Encodings:
        return Encodings(name="exemplars", per_class=self._per_class(task), once=True)

    @torch.no_grad()
    def _place(self, state: State) -> State:
        settings, old = self.settings, state[CENTROIDS]
        means, present = self.space.class_means(state), self.space.present(state)
        centre = state.get("centre", means[present].sum(dim=0).cpu() / max(1, int(present.sum())))
        model = self.autoencoder(state | {"centre": centre}).eval()
        codes = model(means)
        coulomb = settings.placement == "coulomb"
        centroids = place(old, codes[len(old) :].cpu(), spacing=settings.spacing, coulomb=coulomb)
        changes = {"centre": centre, CENTROIDS: centroids}
        if settings.align and present.any():
            shifts = centroids.to(codes.device) - codes
            shifts[: len(old)] = 0
            changes["mean.weight"] = aligned_weight(model, means[present], shifts[present]).cpu()
        return changes

    def _recall(self, task: int, state: State, local: State) -> tuple[Past, Memory, Examples]:
        """The stored codes, decoded by the model to which they belong."""
        teacher = self.autoencoder(state | {name: local[_TEACHER + name] for name in self._shapes}).eval()
        past = Past(teacher, self.space.class_means(state), self.settings)
        memory = Memory.of(local, self.context.device)
        rows = self.context.positions(self.context.arrived(task))[memory.labels]
        return past, memory, past.from_memory(memory.codes, rows)

    def _train(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        context, task = self.context, exchange.task
        past, _, examples = self._recall(task, state, local)
        nearness, row_of = self._nearness(state), context.positions(context.arrived(task))
        held = [row for row in context.rows(task) if local[_HELD][row] > 0]
        missing = self.space.present(state)
        missing[held] = missing[examples.rows] = False
        if self.settings.global_replay and missing.any():
            examples += past.from_centroids(nearness.centroids, missing.nonzero()[:, 0])

        replayed = len(examples.rows.unique())
        frequencies = torch.ones_like(local[_HELD])
        frequencies[held] = local[_HELD][held] / local[_HELD][held].mean()
        objective = Objective(
            model=self.autoencoder(state),
            nearness=nearness,
            teacher=past.teacher,
            known=len(context.arrived(task - 1)),
            replay_share=replayed / (replayed + len(held or context.rows(task))),
            log_frequencies=frequencies.log().to(context.device),
            settings=self.settings,
        )
        draw = past.batches(examples)
        data.fit(
            cast(Training, exchange.reads[0]),
            objective.model,
            lambda x, y: objective.of_records(x, row_of[y]),
            count=float(local["records"]),
            penalty=(lambda: objective.of_replay(draw())) if replayed else None,
            encode=None if self.space.pixels else self.space,
        )
        return objective.model.state_dict()

    def _remember(self, task: int, state: State, data: PrivateData, local: State) -> None:
        _, memory, examples = self._recall(task, state, local)
        if len(memory.labels) and self.settings.exemplars == "latent":
            memory = Memory(recoded(self.autoencoder(state).eval(), examples.values), memory.labels)
        new = data.rows(self._encodings(task), self.encoder(state))
        store(local, [memory, Memory(new.values, new.labels)], self._per_class(task))
