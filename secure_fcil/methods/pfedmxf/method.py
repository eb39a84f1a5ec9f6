"""pFedMxF's exchanges and steps. A finished task's spectrum and head never change again."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from secure_fcil.config import Section
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError
from secure_fcil.methods import averaging
from secure_fcil.methods.class_sums import NAME as CLASS_SUMS
from secure_fcil.methods.class_sums import add_class_sums
from secure_fcil.methods.features import UnitFeatures, grown
from secure_fcil.methods.interface import Context, Exchange, Method, State, Totals
from secure_fcil.methods.pfedmxf import heads
from secure_fcil.methods.pfedmxf.encoder import Encoder
from secure_fcil.methods.pfedmxf.frequencies import Deal
from secure_fcil.methods.pfedmxf.mixture import Mixture, Scorer
from secure_fcil.methods.pfedmxf.training import train
from secure_fcil.methods.ridge import GRAM
from secure_fcil.methods.settings.pfedmxf import PFedMxFSettings
from secure_fcil.models.backbones import Backbone
from secure_fcil.models.blocks import LastBlocks, cut, depth
from secure_fcil.privacy.releases import PrivateData

MAX_WIDTH = 4096
_ROUTING, _REFIT = "router statistics", "refit"
_ROUTER, _COUNTS = "router weights", "class counts"
_PACE = averaging.Pace(plain=0.01, private=0.05, max_step_noise=0.002)


def _spectrum(task: int) -> str:
    return f"spectrum {task + 1}"


def _head(task: int) -> str:
    return f"head weights {task + 1}"


_DEFAULT_BLOCKS = 2


class PFedMxF(Method[PFedMxFSettings]):
    Settings = PFedMxFSettings
    summary = "Spectral adapters and a classifier for each task, a router over them, and personal models."
    trains_backbone = False
    aggregator_only = frozenset({GRAM, heads.GRAM_NOISE, CLASS_SUMS})

    @classmethod
    def divide(
        cls, settings: Section, backbone: Backbone, schema: Schema
    ) -> tuple[Backbone, Backbone] | None:
        if count := blocks_to_adapt(settings, backbone):
            return cut(backbone, count, schema.shape)
        return super().divide(settings, backbone, schema)

    def __init__(self, settings: PFedMxFSettings, context: Context) -> None:
        if (width := UnitFeatures(context).width) > MAX_WIDTH:
            raise ConfigError(
                f"The backbone gives {width:,} features, and pfedmxf takes at most {MAX_WIDTH:,}. "
                "Choose a model.backbone with fewer, or lower data.image_size."
            )
        rest, encoder = context.backbone, Encoder(context)
        blocks = len(rest.module.blocks) if isinstance(rest.module, LastBlocks) else 0
        self.deal = Deal(settings, context, encoder.layer_width)
        self._layers, self._width = len(encoder.layers), width
        resolved = {
            "blocks": blocks or blocks_to_adapt(settings, rest),
            "frequencies": self.deal.size,
            "frequency_sets": self.deal.sets,
            # Under DP a second release of the statistics costs more than it brings.
            "refit": not context.private if settings.refit is None else settings.refit,
        }
        super().__init__(settings.model_copy(update=resolved), context)
        self._training = averaging.training("adapters", settings, _PACE, context, settings.dp_training_share)
        share = (0.99 - settings.dp_training_share) / (2 if self.settings.refit else 1)
        self._routing = heads.Moments(context, width, share=share, once=True)
        self._refitting = heads.Moments(context, width, share=share, once=False)

    def plan(self, task: int) -> list[Exchange]:
        census = averaging.census(self.context, task)
        shapes = {_head(task): (len(self.context.curriculum.tasks[task]), self._width)}
        if self.deal.per_task:
            shapes[_spectrum(task)] = (self._layers, self.deal.per_task)
        exchanges = [
            replace(
                census,
                name=_ROUTING,
                uploads={**census.uploads, **self._routing.uploads(task)},
                reads=census.reads + self._routing.reads,
            ),
            *averaging.rounds(task, shapes, self._training, self.settings.rounds),
        ]
        if self.settings.refit:
            exchanges.append(Exchange(_REFIT, task, self._refitting.uploads(task), self._refitting.reads))
        return exchanges

    def encoder(self, state: State, task: int | None = None) -> Encoder:
        """The router's encoder or, given a task, that task's: the router's plus the task's own spectrum."""
        encoder = Encoder(self.context)
        # Old classes' statistics cannot be measured again, so only the first task may change the router's.
        if self.settings.refit and task != 0 and _spectrum(0) in state:
            encoder.merge(self.deal.of_task(0), state[_spectrum(0)])
        if task is not None:
            encoder.merge(self.deal.of_task(task), state[_spectrum(task)])
        return encoder

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        context, task = self.context, exchange.task
        if exchange.name == _ROUTING:
            moments = self._routing.measure(task, data, self.encoder(state))
            counts = grown(local.get(_COUNTS, torch.zeros(0)), len(context.arrived(task)))
            counts[context.rows(task)] += self._routing.own_counts(data, moments).float()
            local[_COUNTS] = counts
            return averaging.count_records(data, local) | moments
        if exchange.name == _REFIT:
            return self._refitting.measure(task, data, self.encoder(state, task))
        own = self.deal.of_client(data.client)
        change, local[_head(task)] = train(
            data,
            self._training,
            self.encoder(state, task),
            self.deal.of_task(task)[own],
            state[_head(task)],
            row_of=context.positions(context.curriculum.tasks[task]),
            log_prior=self._log_prior(task, local)[context.rows(task)],
            count=float(local["records"]),
        )
        local[_spectrum(task)] = state[_spectrum(task)].clone()
        local[_spectrum(task)][:, own] += change
        return averaging.weighted_update(exchange, state, local, local)

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        task, penalty = exchange.task, self.settings.ridge
        if exchange.name == _ROUTING:
            moments = self._routing.totals(totals)
            running = {name: moments[name] + state.get(name, 0) for name in (GRAM, heads.GRAM_NOISE)}
            running |= add_class_sums(self.context, task, state, totals)
            router = heads.solve(running, penalty)
            return running | {
                "records": totals["records"],
                _ROUTER: router,
                _head(task): router[self.context.rows(task)],
                _spectrum(task): torch.zeros(self._layers, self.deal.per_task),
            }
        if exchange.name == _REFIT:
            moments = self._refitting.totals(totals)
            head = heads.solve(moments, penalty)
            return {_head(task): head} | (moments | {_ROUTER: head.clone()} if task == 0 else {})
        return averaging.averaged(exchange, state, totals)

    def predictor(self, task: int, state: State) -> nn.Module:
        return self.personal_predictor(task, state, {}, 0)

    def personal_predictor(self, task: int, state: State, local: State, client: int) -> nn.Module:
        """Each task's spectrum and head moved towards the client's last ones, and its own class prior."""
        context, experts = self.context, []
        for step in range(task + 1):
            trained = [name for name in (_spectrum(step), _head(step)) if name in local]
            own = state | {name: state[name].lerp(local[name], self.settings.own_weight) for name in trained}
            experts.append(Scorer(self.encoder(own, step), own[_head(step)], context.rows(step)))
        router = Scorer(self.encoder(state), state[_ROUTER], list(range(len(context.arrived(task)))))
        return Mixture(router, experts, self._log_prior(task, local)).to(context.device)

    def _log_prior(self, task: int, local: State) -> Tensor:
        """One record is added to each class, so that none is ruled out."""
        return grown(local.get(_COUNTS, torch.zeros(0)), len(self.context.arrived(task))).log1p()


def blocks_to_adapt(settings: Section, backbone: Backbone) -> int:
    available, wanted = depth(backbone), getattr(settings, "blocks", None)
    if wanted is None:
        return min(_DEFAULT_BLOCKS, available)
    if wanted > available:
        raise ConfigError(
            f"method.blocks = {wanted}, but the backbone {backbone.name} has {available} blocks that can be "
            "adapted. Lower it or remove it. Only DINOv2 and ViT models from 'hf:' have any."
        )
    return wanted
