"""REMIND+, taken to be ACAE-REMIND (Wang et al., 2021): an autoencoder narrows an earlier layer's features.

Uploads: REMIND's, and in the first task the autoencoder's updates.
"""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Step
from secure_fcil.methods.interface import Exchange, State, entries
from secure_fcil.methods.settings.baselines import RemindPlusSettings
from secure_fcil.methods.streaming import Streaming
from secure_fcil.models.seeding import seeded

AUTOENCODER = "autoencoder"
_MOST_CHANNELS = 128
_RECONSTRUCTION = 10.0


class _Channels(nn.Linear):
    """A linear map of the channels at each position."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


class RemindPlus(Streaming[RemindPlusSettings]):
    Settings = RemindPlusSettings
    summary = "REMIND at an earlier layer, with an autoencoder ahead of the quantiser."

    def default_cut(self, most: int) -> int:
        return most // 2

    @cached_property
    def _channels(self) -> int:
        return self.shape_after(super().coder(0, {})[0])[0]

    def autoencoder(self, state: State) -> nn.Sequential:
        wide = self._channels
        narrow = min(wide, self.settings.channels or min(_MOST_CHANNELS, max(8, wide // 4)))
        with seeded(self.context.seed, torch.device("cpu")), torch.no_grad():
            down, up = _Channels(wide, narrow, bias=False), _Channels(narrow, wide)
            up.weight.copy_(nn.init.orthogonal_(down.weight).T)
        (model := nn.Sequential(down, up)).load_state_dict(entries(state, f"{AUTOENCODER}."), strict=False)
        return model.to(self.context.device)

    def coder(self, task: int, state: State) -> tuple[nn.Module, nn.Module]:
        down, up = self.autoencoder(state).eval().requires_grad_(False)
        return nn.Sequential(super().coder(task, state)[0], down).eval(), up

    def _weights(self, model: nn.Module) -> State:
        return {name: value.cpu() for name, value in model.state_dict(prefix=f"{AUTOENCODER}.").items()}

    def initial_state(self) -> State:
        return super().initial_state() | self._weights(self.autoencoder({}))

    def closing(self, task: int) -> list[Exchange]:
        shapes = {name: tuple(value.shape) for name, value in self._weights(self.autoencoder({})).items()}
        count = 0 if task else self.settings.autoencoder_rounds
        return [
            *averaging.rounds(task, shapes, replace(self.training, name=AUTOENCODER), count),
            *super().closing(task),
        ]

    def upload(self, step: Step) -> State:
        if not step.exchange.name.startswith(AUTOENCODER):
            return super().upload(step)
        (lower, upper), model = self.halves(self.network(0, step.state)), self.autoencoder(step.state)
        upper.eval().requires_grad_(False)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            rebuilt = model(features := lower(x))
            error = (rebuilt - features).square().flatten(1).mean(1) / (features.square().mean() + 1e-12)
            return _RECONSTRUCTION * error + step.cross_entropy(upper(rebuilt), y)

        step.fit(model, loss)
        return averaging.weighted_update(step.exchange, step.state, self._weights(model), step.local)
