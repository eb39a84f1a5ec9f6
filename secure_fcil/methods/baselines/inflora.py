"""InfLoRA (Liang and Li, 2024): a task's LoRA reads only directions that earlier tasks' tokens did not use.

Uploads: once a task, each block's second moment of its tokens; each round, FedAvg's update of the
up-projections and the head. All clients share the down-projections, so that average is exact.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from secure_fcil.methods.averaged import Step
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.interface import Exchange, State, Totals
from secure_fcil.methods.settings.baselines import InfLoraSettings
from secure_fcil.methods.token_models import OnTransformer, add_branches
from secure_fcil.privacy.releases import Statistic

MOMENTS, USED, MERGED = "token moments", "used directions ", "merged."


class InfLora(OnTransformer[InfLoraSettings]):
    Settings = InfLoraSettings
    summary = "A LoRA for each task, in directions that earlier tasks' inputs do not reach."
    training_share = 0.79

    @cached_property
    def layers(self) -> list[str]:
        """Each block's key layer, then its value layer. Both take the same tokens."""
        return [f"features.backbone.{name}" for name in self.blocks.projections(("key", "value"))]

    @cached_property
    def _moments(self) -> Statistic:
        # A quarter of the records give the leading directions well, unless there is noise to outweigh.
        return Statistic(
            name=MOMENTS, share=0.2, sample_rate=1 if self.context.private else 0.25, batch_size=32
        )

    def network(self, task: int, state: State) -> Classifier:
        model = Classifier(self.context, task, {})
        branches = add_branches(
            model, self.layers, self.blocks.width, min(self.settings.rank, self.blocks.width)
        )
        for name, branch in zip(self.layers, branches, strict=True):
            branch.down.requires_grad_(False).weight.zero_()
            if MERGED + name in state:
                branch.layer.get_parameter("weight").add_(state[MERGED + name].to(self.context.device))
        model.load_state_dict(state, strict=False)
        return model

    def opening(self, task: int) -> list[Exchange]:
        moments = self.context.record_sum(len(self.layers) // 2, self.blocks.width, self.blocks.width)
        return [Exchange(MOMENTS, task, {MOMENTS: moments}, (self._moments,))]

    def begin(self, task: int, state: State) -> State:
        changes = super().begin(task, state)
        for name in self.layers if task else ():
            up = state[f"{name}.up.weight"]
            changes[MERGED + name] = state.get(MERGED + name, 0) + up @ state[f"{name}.down.weight"]
            changes[f"{name}.up.weight"] = torch.zeros_like(up)
        return changes

    def train(self, model: Classifier, step: Step) -> None:
        step.fit(model, lambda x, y: step.masked_cross_entropy(model(x), y))

    def upload(self, step: Step) -> State:
        if step.exchange.name != MOMENTS:
            return super().upload(step)
        model, inputs = self.network(step.task, step.state).eval(), []
        for name in self.layers[::2]:
            model.get_submodule(name).register_forward_pre_hook(lambda _, given: inputs.append(given[0]))

        def moments(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            inputs.clear()
            model.features(x)
            tokens = normalize(torch.stack(inputs, dim=1), dim=3)
            # A record's term then has a length of at most 1.
            return x.new_ones(len(x), 1), (tokens.mT @ tokens).flatten(1) / (
                tokens.shape[2] * len(inputs) ** 0.5
            )

        return {MOMENTS: step.data.sum(self._moments, moments).view(step.exchange.uploads[MOMENTS].shape)}

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name != MOMENTS:
            return super().combine(exchange, state, totals)
        changes, width, settings = State(), self.blocks.width, self.settings
        energy = settings.energy + (1 - settings.energy) * exchange.task / self.context.planned_tasks
        for block, moment in enumerate(totals[MOMENTS]):
            moment, used = (moment + moment.T) / 2, state.get(f"{USED}{block}", moment[:0]).double()
            free = torch.linalg.svd(used).Vh[len(used) :] if len(used) else torch.eye(width, dtype=used.dtype)
            values, vectors = torch.linalg.eigh(free @ moment @ free.T)
            values, directions = values.flip(0).clamp(min=0), vectors.flip(1).T @ free
            down = torch.zeros_like(self.initial[f"{self.layers[0]}.up.weight"].T)
            down[: len(directions)] = directions[: len(down)] / 3**0.5
            changes |= {f"{name}.down.weight": down for name in self.layers[2 * block : 2 * block + 2]}
            held = (used @ moment @ used.T).trace().clamp(min=0)
            needed = held + values.cumsum(0) - values < energy * (held + values.sum())
            changes[f"{USED}{block}"] = torch.cat([used, directions[needed]]).float()
        return changes
