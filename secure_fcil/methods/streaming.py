"""What REMIND and REMIND+ share: frozen lower layers, codes of their output, and one update a record.

Uploads: in the first task FedAvg's, then k-means sums for the codebooks; later, the upper layers' update.
Codes never leave a client.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from secure_fcil.errors import ConfigError
from secure_fcil.methods import averaging, quantiser
from secure_fcil.methods.averaged import Averaged, Step, with_body
from secure_fcil.methods.classifier import Classifier, trained_weights
from secure_fcil.methods.exemplars import class_places, in_parts
from secure_fcil.methods.interface import Context, Exchange, State, Totals
from secure_fcil.methods.settings.baselines import RemindSettings
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import Encodings, Sgd, Statistic

CODEBOOKS, CODES, LABELS = "codebooks", "codes", "code labels"
_MEMORY, _STREAM = "memory", "stream"
_CLUSTERS = Statistic(name=CODEBOOKS, share=0, sample_rate=0.25, batch_size=32)


def survivors(labels: Tensor, capacity: int) -> Tensor:
    """What is left after evicting at random from whichever class is largest."""
    ranks = torch.rand(len(labels))
    for own in class_places(labels):
        ranks[own] += torch.randperm(len(own))
    return ranks.argsort()[:capacity].sort().values


class Streaming[S: RemindSettings](Averaged[S]):
    """Under dFIL, features are noised before they are quantised."""

    protections = frozenset({"encryption", "dfil"})
    refusals: ClassVar = {"dp": "one record can evict another's code, and codes are replayed without noise"}

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, with_body(context, settings.hidden))
        module = self.context.backbone.module
        layers = list(module) if type(module) is nn.Sequential else []
        starts = [
            p
            for p, layer in enumerate(layers)
            if any(w.ndim > 1 and w.requires_grad for w in layer.parameters())
        ]
        default = 0 if context.backbone.frozen else self.default_cut(max(0, len(starts) - 1))
        cut = default if settings.cut is None else settings.cut
        if cut > len(starts):
            raise ConfigError(
                f"method.cut = {cut}, but the backbone has {len(starts)} layers to cut after. Lower it."
            )
        self._place = starts[cut] if cut < len(starts) else None
        self.settings = settings.model_copy(update={"cut": cut})

    @abstractmethod
    def default_cut(self, most: int) -> int:
        """How many layers with weights are frozen, of the `most` that leave one to train."""

    def halves(self, model: Classifier) -> tuple[nn.Module, Classifier]:
        """The frozen layers, and `model` without them. Its other weights keep their names."""
        whole: Any = model.features.backbone
        parts = (
            (whole, nn.Identity()) if self._place is None else (whole[: self._place], whole[self._place :])
        )
        model.features.backbone = parts[1]
        return parts[0].eval().requires_grad_(False), model

    def coder(self, task: int, state: State) -> tuple[nn.Module, nn.Module]:
        """From inputs to what is quantised, and from that to what the upper layers take."""
        return self.halves(self.network(task, state))[0], nn.Identity()

    def codec(self, task: int, state: State) -> tuple[nn.Module, None]:
        return self.coder(task, state)[0], None

    def shape_after(self, encoder: nn.Module) -> tuple[int, ...]:
        return tuple(encoder(made_up_inputs(self.context.input_shape, 1).to(self.context.device)).shape[1:])

    @cached_property
    def code_shape(self) -> tuple[int, ...]:
        return self.shape_after(self.coder(0, {})[0])

    def initial_state(self) -> State:
        books = min(self.settings.codebooks, max(1, self.code_shape[0] // 4))
        return self.initial | {
            CODEBOOKS: torch.zeros(books, quantiser.ENTRIES, -(-self.code_shape[0] // books))
        }

    def _memory(self, task: int) -> Exchange:
        return averaging.silent(
            _MEMORY, task, Encodings(name="codes", per_class=self.settings.memory, once=True)
        )

    def opening(self, task: int) -> list[Exchange]:
        return [self._memory(task)] if task else []

    def rounds(self, task: int) -> list[Exchange]:
        if not task:
            return super().rounds(task)
        upper = trained_weights(self.context, self.halves(self.network(task, {}))[1])
        shapes = {name: shape for name, shape in self.shapes(task).items() if name in upper}
        settings, rate = self.settings, self.training.learning_rate
        stream = Sgd(name=_STREAM, epochs=1, batch_size=1, learning_rate=rate, momentum=settings.momentum)
        stream = replace(stream, weight_decay=settings.weight_decay)
        return averaging.rounds(task, shapes, stream, settings.stream_rounds)

    def closing(self, task: int) -> list[Exchange]:
        if task:
            return []
        books, entries, values = self.initial_state()[CODEBOOKS].shape
        sums = {CODEBOOKS: Sum((books, entries, values + 2), 2.0**50, 72)}
        count = self.settings.codebook_rounds
        return [
            *(Exchange(f"{CODEBOOKS}, round {n + 1}", 0, sums, (_CLUSTERS,)) for n in range(count)),
            self._memory(0),
        ]

    def upload(self, step: Step) -> State:
        if step.exchange.name == _MEMORY:
            self._remember(step)
            return averaging.done()
        if CODEBOOKS not in step.exchange.uploads:
            return super().upload(step)
        encoder, codebooks = self.coder(0, step.state)[0], step.state[CODEBOOKS].to(self.context.device)
        terms = step.data.sum(
            _CLUSTERS, lambda x, y: (x.new_ones(len(x), 1), quantiser.cluster_terms(encoder(x), codebooks))
        )
        return {CODEBOOKS: terms.view(step.exchange.uploads[CODEBOOKS].shape)}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if CODEBOOKS in exchange.uploads:
            return {CODEBOOKS: quantiser.refitted(state[CODEBOOKS], totals[CODEBOOKS])}
        return super().combine(exchange, state, totals)

    def _remember(self, step: Step) -> None:
        (release,), codebooks = step.exchange.reads, step.state[CODEBOOKS]
        values, labels, _ = step.data.rows(cast(Encodings, release), self.coder(step.task, step.state)[0])
        codes = in_parts(lambda part: quantiser.encode(part, codebooks), values, torch.device("cpu"))
        old = len(step.local.get(LABELS, ()))
        codes, labels = (
            torch.cat([step.local.get(name, new[:0]), new])
            for name, new in {CODES: codes, LABELS: labels}.items()
        )
        kept = survivors(labels, self.settings.memory)
        step.local[CODES], step.local[LABELS], new = codes[kept], labels[kept], kept[kept >= old]
        step.data.retain(new - old, quantiser.decode(codes[new], codebooks, self.code_shape))

    def train(self, model: Classifier, step: Step) -> None:
        if not step.task:
            return super().train(model, step)
        device, settings = self.context.device, self.settings
        (encoder, decoder), (_, upper) = self.coder(step.task, step.state), self.halves(model)
        codebooks, codes, labels = (
            each.to(device) for each in (step.state[CODEBOOKS], step.local[CODES], step.local[LABELS])
        )
        mixing = torch.distributions.Beta(settings.mixup, settings.mixup) if settings.mixup else None

        def restored(codes: Tensor) -> Tensor:
            return decoder(quantiser.decode(codes, codebooks, self.code_shape))

        def loss(own: Tensor, y: Tensor) -> Tensor:
            """One pass over the record and its replayed company, which is mixed in pairs."""
            first, second = torch.randint(max(1, len(labels)), (2, settings.replayed * bool(len(labels))))
            share = mixing.sample(first.shape).to(device) if mixing else torch.ones(len(first), device=device)
            features = restored(torch.cat([own.to(codes.dtype), codes[first], codes[second]]))
            new, one, other = features.split([len(y), len(first), len(first)])
            logits = upper(torch.cat([new, other.lerp(one, share.view(-1, *[1] * (one.ndim - 1)))]))
            losses = step.cross_entropy(logits, torch.cat([y, labels[first]]))
            replayed = step.cross_entropy(logits[len(y) :], labels[second]).lerp(losses[len(y) :], share)
            return (losses[: len(y)] + replayed.sum()) / (1 + len(first))

        return step.fit(upper, loss, encode=lambda x: quantiser.encode(encoder(x), codebooks).float())
