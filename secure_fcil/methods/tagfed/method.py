"""TagFed's plan, its client step and its aggregate step."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from secure_fcil.errors import ConfigError
from secure_fcil.methods.features import one_hot
from secure_fcil.methods.interface import Context, Exchange, Method, State, Totals, entries
from secure_fcil.methods.settings.tagfed import TagFedSettings
from secure_fcil.methods.tagfed import groups
from secure_fcil.methods.tagfed.losses import ClientLoss, log_prior
from secure_fcil.methods.tagfed.network import Blueprint, Network
from secure_fcil.methods.tagfed.prediction import PersonalModel, TaskModel
from secure_fcil.methods.tagfed.tracing import SubNetwork, Trainee
from secure_fcil.privacy.releases import Encodings, PrivateData, Sgd, Statistic
from secure_fcil.privacy.rows import Rows

_COUNTS = Statistic(name="class counts, which stay on the client", share=1.0)
# An exchange must declare an upload. This one never has a row.
_NOTHING = {"nothing": Rows()}
_LAST = "last training"
_LAST_RATE = 0.2


class TagFed(Method[TagFedSettings]):
    """A task is known by its classes. A step with the classes of an earlier one is a revisit."""

    Settings = TagFedSettings
    summary = "Keeps a pruned sub-network for each task, and distils through the server from noised features."
    protections = frozenset({"dfil"})

    def __init__(self, settings: TagFedSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._tasks = dict(enumerate(dict.fromkeys(context.curriculum.tasks), start=1))
        revisits = len(context.curriculum.tasks) - len(self._tasks)
        self._capacity = settings.capacity or context.planned_tasks - revisits
        if self._capacity < len(self._tasks):
            raise ConfigError(
                f"method.capacity = {self._capacity} leaves no weights for some of the "
                f"{len(self._tasks)} different tasks. Raise it before the first round."
            )
        tag_of = {classes: tag for tag, classes in self._tasks.items()}
        self._tags = [tag_of[classes] for classes in context.curriculum.tasks]
        self._features = Encodings(name="feature maps", per_class=settings.records_per_class)
        self._training = Sgd(
            name="training",
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            momentum=settings.momentum,
        )
        self._warm_up = replace(self._training, name="training before pruning")
        self._last = replace(self._training, name=_LAST, learning_rate=_LAST_RATE * settings.learning_rate)
        self._rounds = {f"round {n}": n / settings.rounds for n in range(1, settings.rounds + 1)}

    @cached_property
    def _blueprint(self) -> Blueprint:
        return Blueprint(self.settings, self.context)

    def plan(self, task: int) -> list[Exchange]:
        context, settings = self.context, self.settings
        reads = (_COUNTS, self._warm_up) if self._first_visit(task) else (_COUNTS,)
        classes = context.arrived(task) if settings.grouping == "logits" else context.curriculum.tasks[task]
        uploads = {
            "features": Rows(self._blueprint.feature_shape),
            "logits": Rows((len(classes),)),
            "labels": Rows(classes=max(context.arrived(task)) + 1),
        }
        sent, encodings = (uploads, (self._features,)) if settings.aggregation else (_NOTHING, ())
        return [
            *(
                Exchange(name, task, sent, (*reads, self._training, *encodings), sampled=True)
                for name in self._rounds
            ),
            # Every client learns from the server's last model, also one that no round has drawn.
            Exchange(_LAST, task, _NOTHING, (*reads, self._last)),
        ]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        step, tag = exchange.task, self._tags[exchange.task]
        classes = self._tasks[tag]
        counts = data.sum(_COUNTS, lambda _, y: (one_hot(y, classes), one_hot(y, classes).sum(1, True)))[:, 0]
        if not (sub := self._sub_network(tag, local)).begun:
            sub.begin()
            self._train(self._warm_up, step, state, data, local, counts)
        if self._first_visit(step):
            sub.prune(self._rounds.get(exchange.name, 1.0), self._capacity)
        self._train(
            self._last if exchange.name == _LAST else self._training, step, state, data, local, counts
        )
        if self._features not in exchange.reads:
            return {name: torch.empty(0) for name in _NOTHING}
        return self._upload(step, sub.load().eval().requires_grad_(False), data)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if self._features not in exchange.reads:
            return {}
        grouped, device = defaultdict(list), self.context.device
        for rows in totals.rows.values():
            if len(rows["labels"]):
                tag, logits = self._group(exchange.task, rows["logits"])
                targets = self.context.positions(self._tasks[tag]).cpu()[rows["labels"]]
                known = targets >= 0
                features, logits, targets = (
                    part[known].to(device) for part in (rows["features"], logits, targets)
                )
                grouped[tag].append((features, logits, targets))
        changes: State = {}
        for tag, uploads in grouped.items():
            pooled = torch.cat([features for features, _, _ in uploads])
            # One row is nothing to learn from, and batch normalisation cannot take it.
            if len(pooled) < 2:
                continue
            model = self._server_model(tag, state) or self._blueprint.classifier(self._tasks[tag])
            groups.train_model(model, uploads, self.settings)
            spread = groups.spread(pooled) if self.settings.inference == "distance" else {}
            for kind, values in (("model", model.state_dict()), ("spread", spread)):
                changes |= {f"{kind}/{tag}/{name}": value.cpu() for name, value in values.items()}
        return changes

    def personal_predictor(self, task: int, state: State, local: State, client: int) -> nn.Module | None:
        models = [
            TaskModel(
                self._sub_network(tag, local).load(),
                self._server_model(tag, state),
                self.settings.server_share,
                entries(state, f"spread/{tag}/"),
                columns,
            )
            for tag, columns in self._columns(task).items()
            # A client that joined late has no network for the tasks before.
            if self._sub_network(tag, local).begun
        ]
        return PersonalModel(models, len(self.context.arrived(task))) if models else None

    def codec(self, task: int, state: State) -> tuple[nn.Module, None]:
        return self._blueprint.network(self.context.curriculum.tasks[task]).encoder, None

    def _train(
        self, release: Sgd, step: int, state: State, data: PrivateData, local: State, counts: Tensor
    ) -> None:
        settings, tag = self.settings, self._tags[step]
        sub = self._sub_network(tag, local)
        prior = log_prior(counts).to(self.context.device)
        dfil = data.dfil if settings.noise_aware else None
        loss = ClientLoss(sub.load(), self._server_model(tag, state), prior, dfil, settings)
        # Momentum lengthens a steady step by 1 / (1 - momentum).
        mask_step = settings.mask_learning_rate * (1 - settings.momentum) / settings.learning_rate
        trainee, target_of = Trainee(sub, loss, mask_step), self.context.positions(self._tasks[tag])
        data.fit(release, trainee, lambda x, y: trainee(x, target_of[y]), count=float(counts.sum()))
        sub.store(trainee.masks, first_visit=self._first_visit(step))

    def _upload(self, step: int, network: Network, data: PrivateData) -> State:
        features, labels, _ = data.rows(self._features, network.encoder)
        # From the noised features, so that the logits reveal nothing more about a record.
        parts = features.split(self.settings.batch_size)
        logits = torch.cat([network.classifier(part.to(self.context.device)).cpu() for part in parts])
        if self.settings.grouping == "logits":
            everywhere = logits.new_full((len(logits), len(self.context.arrived(step))), groups.ABSENT)
            logits = everywhere.index_copy(1, torch.tensor(self.context.rows(step)), logits)
        return {"features": features, "logits": logits, "labels": labels}

    def _group(self, step: int, logits: Tensor) -> tuple[int, Tensor]:
        """The tag of the task that an upload belongs to, and its logits for that task's classes."""
        if self.settings.grouping == "task":
            return self._tags[step], logits
        columns = self._columns(step)
        tag = list(columns)[groups.group_of(logits, list(columns.values()))]
        return tag, logits[:, columns[tag]]

    def _columns(self, step: int) -> dict[int, list[int]]:
        """For each task so far, where its classes are among those that have arrived."""
        return {tag: self.context.rows(self._tags.index(tag)) for tag in self._tags[: step + 1]}

    def _first_visit(self, step: int) -> bool:
        return self._tags.index(self._tags[step]) == step

    def _sub_network(self, tag: int, local: State) -> SubNetwork:
        return SubNetwork(
            self._blueprint.network(self._tasks[tag]), local, tag, tracing=self.settings.tracing
        )

    def _server_model(self, tag: int, state: State) -> nn.Module | None:
        if not (weights := entries(state, f"model/{tag}/")):
            return None
        model = self._blueprint.classifier(self._tasks[tag])
        model.load_state_dict(weights)
        return model
