"""A linear head that grows with the classes, over unit features, and its place in the state."""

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


def initial_weights(context: Context) -> State:
    """A head without rows, and whatever of the backbone training can change."""
    features = UnitFeatures(context)
    backbone = {f"features.{name}": value for name, value in trained_weights(context, features).items()}
    return backbone | {"head.weight": torch.zeros(0, features.width), "head.bias": torch.zeros(0)}


def grown_head(context: Context, task: int, state: State) -> State:
    """The head with a row of zeros for each class that `task` brings."""
    return {name: grown(state[name], len(context.arrived(task))) for name in ("head.weight", "head.bias")}


def weight_shapes(initial: State, classes: int) -> dict[str, tuple[int, ...]]:
    """The shapes that `initial_weights` have once the head has `classes` rows."""
    return {
        name: (classes, *value.shape[1:]) if name.startswith("head.") else tuple(value.shape)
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
