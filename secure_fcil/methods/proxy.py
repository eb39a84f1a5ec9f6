"""The proxy server of GLFC and LGA: it rebuilds records from their gradients, and picks the next teacher.

Uploads: FedAvg's, and once a task, for one perturbed record of each class, its gradient in a small random
network. That is gradient inversion by design: only dFIL's noise on the record stands in its way.
"""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from secure_fcil.methods import averaging, exemplars
from secure_fcil.methods.averaged import TEACHER, Step
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.interface import Context, Exchange, State, Totals, entries
from secure_fcil.methods.settings.baselines import GlfcSettings
from secure_fcil.models.seeding import seeded
from secure_fcil.privacy.releases import Encodings
from secure_fcil.privacy.rows import Rows

GRADIENTS = "prototype gradients"
BEST, SCORE, REBUILT, REBUILT_LABELS = "best.", "best score", "rebuilt", "rebuilt labels"
_SAMPLE = Encodings(name="prototypes", per_class=64)
_CHANNELS, _HIDDEN = 12, 32


class GradientEncoder:
    """A small network with sigmoids and public random weights, as in Zhu et al. (2019)."""

    def __init__(self, context: Context, classes: int) -> None:
        self._shape, self._device = context.input_shape, context.device
        with seeded(context.seed, torch.device("cpu")), torch.no_grad():
            if len(self._shape) == 3:
                sizes = zip((self._shape[0], _CHANNELS, _CHANNELS), (2, 2, 1), strict=True)
                layers: list[nn.Module] = [nn.Conv2d(each, _CHANNELS, 5, stride, 2) for each, stride in sizes]
            else:
                layers = [nn.Linear(math.prod(self._shape), _HIDDEN)]
            body = nn.Sequential(*(part for layer in layers for part in (layer, nn.Sigmoid())), nn.Flatten())
            for weight in body.parameters() if len(self._shape) == 3 else ():
                weight.uniform_(-0.5, 0.5)
            head = nn.Linear(body(torch.zeros(1, *self._shape)).shape[1], classes)
        self.network = body.append(head).to(self._device)
        self.classes, self.size = classes, sum(w.numel() for w in self.network.parameters())

    def gradients(self, x: Tensor, labels: Tensor) -> Tensor:
        """A row for each record."""

        def loss(weights: State, x: Tensor, y: Tensor) -> Tensor:
            return cross_entropy(torch.func.functional_call(self.network, weights, x[None]), y[None])

        weights = {name: weight.detach() for name, weight in self.network.named_parameters()}
        parts = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, labels).values()
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    def labels(self, gradients: Tensor) -> Tensor:
        """Only the true class has a negative gradient in the last bias."""
        return gradients[:, -self.classes :].argmin(1)

    @torch.enable_grad()
    def invert(self, gradients: Tensor, steps: int) -> Tensor:
        gradients = gradients.to(self._device)
        x = torch.full((len(gradients), *self._shape), 0.5, device=self._device, requires_grad=True)
        labels, best, least = self.labels(gradients), x.detach().clone(), x.new_full((len(x),), torch.inf)
        optimizer = torch.optim.LBFGS([x], max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            errors = (self.gradients(x, labels) - gradients).square().sum(1)
            better = errors.detach() < least
            best[better], least[better] = x.detach()[better], errors.detach()[better]
            (x.grad,) = torch.autograd.grad(errors.sum(), x)
            return errors.sum().detach()

        optimizer.step(closure)
        return best


def even_within(sizes: Tensor, groups: Tensor) -> Tensor:
    """Each size over the mean size of its group."""
    same = (groups[:, None] == groups).to(sizes.dtype)
    return (sizes + 1e-12) / (same @ sizes / same.sum(1) + 1e-12)


class Proxied[S: GlfcSettings](exemplars.Rehearsing[S]):
    protections = frozenset({"dfil"})
    refusals: ClassVar = {
        "encryption": "its proxy server reads single clients' gradients and scores the plain model",
        "dp": "it sends gradients of single records, and its loss weights tie a batch together",
    }

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        self.aggregator_only = frozenset(
            {SCORE, REBUILT, REBUILT_LABELS, *(BEST + name for name in self.initial)}
        )

    def encoder(self, task: int) -> GradientEncoder:
        """It changes only if a deployment gains more classes than it planned."""
        context = self.context
        return GradientEncoder(context, max(context.planned_classes, 1 + max(context.arrived(task))))

    @abstractmethod
    def losses(self, hard: Tensor, soft: Tensor, errors: Tensor, old_tasks: Tensor, task: int) -> Tensor:
        """From each record's two losses, its error on its own class, and its earlier task or -1."""

    def score(self, model: Classifier, features: Tensor, rows: Tensor, progress: float) -> Tensor:
        """How the proxy rates the model after this share of the task's rounds."""
        return (model.classify(features).argmax(1) == rows).float().mean()

    def rounds(self, task: int) -> list[Exchange]:
        first, *rest = super().rounds(task)
        return [
            first,
            Exchange(GRADIENTS, task, {GRADIENTS: Rows((self.encoder(task).size,))}, (_SAMPLE,)),
            *rest,
        ]

    def closing(self, task: int) -> list[Exchange]:
        return [averaging.silent("memory", task, exemplars.CANDIDATES)]

    def begin(self, task: int, state: State) -> State:
        best = {TEACHER + name: value for name, value in entries(state, BEST).items()}
        return super().begin(task, state) | best | {REBUILT_LABELS: torch.empty(0, dtype=torch.int64)}

    def train(self, model: Classifier, step: Step) -> None:
        teacher = self.teacher(step) if step.task else None
        task_of = torch.zeros_like(step.row_of)
        for task in reversed(range(step.task + 1)):
            task_of[list(self.context.curriculum.tasks[task])] = task
        has_old = len(step.local.get(exemplars.LABELS, ())) > 0

        def loss(x: Tensor, y: Tensor, replayed: bool) -> Tensor:
            logits = model(x)
            truth = one_hot(step.row_of[y], logits.shape[1]).to(logits.dtype)
            taught = teacher(x).sigmoid() if teacher else truth[:, :0]
            hard, soft = (
                binary_cross_entropy_with_logits(logits, target, reduction="none").sum(1)
                for target in (truth, torch.cat([taught, truth[:, taught.shape[1] :]], dim=1))
            )
            errors = 1 - (logits.detach().sigmoid() * truth).sum(1) if has_old else torch.ones_like(hard)
            return self.losses(
                hard, soft, errors, task_of[y] if replayed else torch.full_like(y, -1), step.task
            )

        self.fit_with_replay(model, step, loss)

    def upload(self, step: Step) -> State:
        if step.exchange.name == GRADIENTS:
            return {GRADIENTS: self._prototype_gradients(step)}
        if "done" in step.exchange.uploads:
            self.remember(step)
            return averaging.done()
        return super().upload(step)

    def _prototype_gradients(self, step: Step) -> Tensor:
        model, device = self.network(step.task, step.state).eval().requires_grad_(False), self.context.device
        values, labels, _ = step.data.rows(_SAMPLE, nn.Identity())
        if not len(labels):
            return torch.empty(0, self.encoder(step.task).size)
        features = exemplars.in_parts(model.features, values, device)
        chosen = torch.cat([own[exemplars.herd(features[own], 1)] for own in exemplars.class_places(labels)])
        step.data.retain(chosen)
        x, y, spread = (
            values[chosen].to(device),
            labels[chosen].to(device),
            float(features.std(0, correction=0).mean()),
        )
        # The record moves to where it is classified rightly even with noise on its features.
        for _ in range(self.settings.perturbation_steps):
            noised = (clean := model.features(x.requires_grad_())) + spread * torch.randn_like(clean)
            (gradient,) = torch.autograd.grad(step.cross_entropy(model.classify(noised), y).sum(), x)
            x = (x - 0.1 * gradient).detach()
        return self.encoder(step.task).gradients(x, y).cpu()

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name != GRADIENTS:
            changes = super().combine(exchange, state, totals)
            return changes | self.monitor(exchange, state | changes)
        gradients = torch.cat([rows[GRADIENTS] for rows in totals.rows.values()])
        changes = {SCORE: torch.tensor(-1.0), **{BEST + name: state[name] for name in self.initial}}
        if len(gradients):
            rebuilt = (encoder := self.encoder(exchange.task)).invert(
                gradients, self.settings.inversion_steps
            )
            changes |= {REBUILT: rebuilt.cpu(), REBUILT_LABELS: encoder.labels(gradients)}
        return changes | self.monitor(exchange, state | changes)

    @torch.no_grad()
    def monitor(self, exchange: Exchange, state: State) -> State:
        """The model takes the best one's place unless it does worse on the rebuilt records."""
        best = {BEST + name: state[name] for name in self.initial}
        if not len(labels := state[REBUILT_LABELS]):
            return best
        context, model = self.context, self.network(exchange.task, state).eval()
        rows = context.positions(context.arrived(exchange.task))[
            labels.clamp(max=len(context.schema.classes) - 1)
        ]
        done = max(1, [each.name for each in self.rounds(exchange.task)].index(exchange.name))
        score = self.score(
            model, model.features(state[REBUILT].to(context.device)), rows, done / self.settings.rounds
        )
        return best | {SCORE: score.cpu()} if score >= state[SCORE] else {}
