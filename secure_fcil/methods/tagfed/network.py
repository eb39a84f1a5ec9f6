"""The backbone cut in two, with a compression layer at the cut, where the noise goes."""

import copy
from collections import OrderedDict

import torch
from torch import Tensor, nn

from secure_fcil.methods.interface import Context, State
from secure_fcil.methods.settings.tagfed import TagFedSettings
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.models.networks import mlp

_CHANNELS, _VALUES = 4, 32  # What the compression layer leaves of a map, and of a vector.
_HIDDEN = 128


class Network(nn.Module):
    """`encoder` gives the features that are uploaded, and `classifier` the logits of one task from them."""

    def __init__(self, encoder: nn.Sequential, classifier: nn.Sequential, frozen: bool) -> None:
        super().__init__()
        self.encoder, self.classifier, self._frozen = encoder, classifier, frozen

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.encoder(x))

    def train(self, mode: bool = True) -> Network:
        super().train(mode)
        self.encoder[0].train(mode and not self._frozen)
        return self

    def changeable(self) -> State:
        """The weights and buffers, but for a frozen backbone's."""
        entries = self.state_dict().items()
        return {
            name: value for name, value in entries if not (self._frozen and name.startswith("encoder.lower."))
        }

    def shared(self) -> list[str]:
        """The weights that tasks divide among them. Each task has its own copy of everything else."""
        return [
            name
            for name, weight in self.named_parameters()
            if weight.requires_grad
            and weight.ndim > 1
            and name.startswith(("encoder.lower.", "classifier.upper."))
        ]


class Blueprint:
    """The initial model. It follows from the seed, so every party has the same."""

    def __init__(self, settings: TagFedSettings, context: Context) -> None:
        self._context = context
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(context.seed)
            lower, upper = _halves(copy.deepcopy(context.backbone.module).eval(), settings.cut, context)
            hidden = lower(made_up_inputs(context.input_shape, 2))
            compress, expand = _compression(hidden, settings.compression)
            features = compress(hidden)
            self.feature_shape = tuple(features.shape[1:])
            if upper is None:
                expand, upper = nn.Identity(), mlp(self.feature_shape, _HIDDEN)
            self._head = nn.Linear(upper(expand(features)).shape[1], len(context.schema.classes))
        self._encoder = nn.Sequential(OrderedDict(lower=lower, compress=compress)).to(context.device)
        self._body = OrderedDict(expand=expand, upper=upper)

    def classifier(self, classes: tuple[int, ...]) -> nn.Sequential:
        head = copy.deepcopy(self._head)
        head.out_features = len(classes)
        head.weight = nn.Parameter(head.weight.detach()[list(classes)])
        head.bias = nn.Parameter(torch.zeros(len(classes)))
        return nn.Sequential(copy.deepcopy(self._body) | {"head": head}).to(self._context.device)

    def network(self, classes: tuple[int, ...]) -> Network:
        lower, frozen = self._encoder[0], self._context.backbone.frozen
        # A frozen backbone may be large, and all tasks can use the one copy.
        encoder = copy.deepcopy(self._encoder, {id(lower): lower} if frozen else {})
        return Network(encoder, self.classifier(classes), frozen)


def _halves(module: nn.Module, cut: int, context: Context) -> tuple[nn.Module, nn.Module | None]:
    """The first `cut` layers with weights, each with what follows it, and the rest if there is any."""
    if context.backbone.frozen or type(module) is not nn.Sequential:
        return module, None
    starts = [place for place, layer in enumerate(module) if any(p.ndim > 1 for p in layer.parameters())]
    return (module[: starts[cut]], module[starts[cut] :]) if cut < len(starts) else (module, None)


def _compression(hidden: Tensor, size: int | None) -> tuple[nn.Module, nn.Module]:
    """A layer down to `size` channels or values, and one back up, which starts as its transpose."""
    if size == 0:
        return nn.Identity(), nn.Identity()
    down: nn.Conv2d | nn.Linear
    up: nn.Conv2d | nn.Linear
    if hidden.ndim == 4:
        wide, size = hidden.shape[1], size or _CHANNELS
        down, up = nn.Conv2d(wide, size, 1, bias=False), nn.Conv2d(size, wide, 1)
    else:
        wide, size = hidden.shape[-1], size or _VALUES
        down, up = nn.Linear(wide, size, bias=False), nn.Linear(size, wide)
    nn.init.orthogonal_(down.weight)
    up.weight.copy_(down.weight.transpose(0, 1))
    return down, up
