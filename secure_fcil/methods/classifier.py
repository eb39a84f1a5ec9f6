"""A linear head that grows with the classes, over unit features, and its place in the state."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from secure_fcil.methods.averaging import weighted_update
from secure_fcil.methods.features import UnitFeatures, grown
from secure_fcil.methods.interface import Context, Exchange, State
from secure_fcil.privacy.releases import PrivateData, Training

# Features of length 1 would otherwise need very large weights for a confident prediction.
LOGIT_SCALE = 16.0


class Classifier(nn.Module):
    """The state's entries are named as in this module's `state_dict`."""

    def __init__(self, context: Context, task: int, state: State) -> None:
        super().__init__()
        self.features = UnitFeatures(context)
        self.head = nn.Linear(self.features.width, len(context.arrived(task)), device=context.device)
        self.load_state_dict(state, strict=False)

    def classify(self, features: Tensor) -> Tensor:
        return LOGIT_SCALE * self.head(features)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.features(x))


def trained_weights(context: Context, module: nn.Module) -> State:
    """Whatever of `module` training can change."""
    trained = {name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad}
    if not (context.private or context.backbone.frozen):
        # Running statistics are averaged too. They get no noise, so under DP they never leave.
        trained |= {name for name, buffer in module.named_buffers() if buffer.is_floating_point()}
    return {name: value.cpu() for name, value in module.state_dict().items() if name in trained}


def initial_weights(context: Context, model: nn.Module | None = None) -> State:
    """What training can change of `model`, or of a plain classifier. Entries named head have no rows yet."""
    weights = trained_weights(context, Classifier(context, 0, {}) if model is None else model)
    return {name: value[:0].clone() if name.startswith("head") else value for name, value in weights.items()}


def grown_head(context: Context, task: int, state: State) -> State:
    """The head with a row of zeros for each class that `task` brings."""
    classes = len(context.arrived(task))
    return {name: grown(value, classes) for name, value in state.items() if name.startswith("head")}


def weight_shapes(initial: State, classes: int) -> dict[str, tuple[int, ...]]:
    """The shapes that `initial_weights` have once the head has `classes` rows."""
    return {
        name: (classes, *value.shape[1:]) if name.startswith("head") else tuple(value.shape)
        for name, value in initial.items()
    }


def train_classifier(
    context: Context, exchange: Exchange, release: Training, state: State, data: PrivateData, local: State
) -> State:
    """A round of cross-entropy on the task's records alone, and its upload."""
    model = Classifier(context, exchange.task, state)
    row_of = context.positions(context.arrived(exchange.task))
    data.fit(
        release,
        model,
        lambda x, y: cross_entropy(model(x), row_of[y], reduction="none"),
        count=float(local["records"]),
    )
    return weighted_update(exchange, state, model.state_dict(), local)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def holding(model: nn.Module, free: Mapping[str, Tensor]) -> Callable[[], None]:
    """An `after_step` that puts back each named weight's values where its mask in `free` is false."""
    weights = model.state_dict()
    held = [
        (weights[name], mask.to(weights[name].device), weights[name].clone()) for name, mask in free.items()
    ]

    def put_back() -> None:
        for weight, mask, start in held:
            torch.where(mask, weight, start, out=weight)

    return put_back


def largest(values: Tensor, among: Tensor, share: float) -> Tensor:
    """A mask of the `share` of the values in the mask `among` that are largest in size."""
    order = values.abs().masked_fill(~among, -1).flatten().argsort(descending=True, stable=True)
    mask = torch.zeros(values.numel(), dtype=torch.bool, device=values.device)
    mask[order[: round(share * int(among.sum()))]] = True
    return mask.view(values.shape)
