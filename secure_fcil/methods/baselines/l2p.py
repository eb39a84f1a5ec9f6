"""Learning to Prompt (Wang et al., 2022): an image's plain feature picks prompts that join its tokens.

Uploads: FedAvg's, of the prompts, their keys and the head alone.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from secure_fcil.methods.averaged import Step
from secure_fcil.methods.averaging import Pace
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.interface import Context, State
from secure_fcil.methods.settings.baselines import L2pSettings
from secure_fcil.methods.token_models import OnTransformer


class Prompted(Classifier):
    def __init__(self, context: Context, task: int, state: State, settings: L2pSettings) -> None:
        super().__init__(context, task, state)
        self.prompts = nn.Embedding(
            settings.pool, settings.length * context.backbone.features, device=context.device
        )
        self.keys = nn.Embedding(settings.pool, self.features.width, device=context.device)
        nn.init.zeros_(self.prompts.weight)
        nn.init.normal_(self.keys.weight, std=self.features.width**-0.5)
        self._chosen, self._token_width = settings.chosen, context.backbone.features
        self.load_state_dict(state, strict=False)

    def with_query(self, x: Tensor) -> Tensor:
        return torch.cat([self.features(x), x], dim=1)

    def choose(self, query: Tensor) -> Tensor:
        return (query @ normalize(self.keys.weight.detach()).T).topk(self._chosen).indices

    def prompted(self, both: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the mean cosine distance from the query to its keys."""
        query, tokens = both[:, : self.features.width], both[:, self.features.width :]
        chosen = self.choose(query)
        distance = 1 - (normalize(self.keys(chosen), dim=2) * query[:, None]).sum(2).mean(1)
        # Offsets from the mean token. In late blocks, random prompts would draw most of the attention.
        usual = tokens.unflatten(1, (-1, self._token_width)).mean(1, keepdim=True)
        prompts = usual + self.prompts(chosen).flatten(1).unflatten(1, (-1, self._token_width))
        return self.classify(self.features(torch.cat([tokens, prompts.flatten(1)], dim=1))), distance

    def forward(self, x: Tensor) -> Tensor:
        return self.prompted(self.with_query(x))[0]


class L2p(OnTransformer[L2pSettings]):
    Settings = L2pSettings
    summary = "A pool of prompts for a frozen transformer, picked for each image by their keys."

    def pace(self) -> Pace:
        """Prompts dilute what tells images apart, so the head needs longer steps than under a LoRA."""
        return Pace(0.02, 0.2, 0.005)

    def network(self, task: int, state: State) -> Prompted:
        return Prompted(self.context, task, state, self.settings)

    def train(self, model: Prompted, step: Step) -> None:
        def loss(both: Tensor, y: Tensor) -> Tensor:
            logits, distance = model.prompted(both)
            return step.masked_cross_entropy(logits, y) + self.settings.pull_weight * distance

        step.fit(model, loss, encode=model.with_query)
