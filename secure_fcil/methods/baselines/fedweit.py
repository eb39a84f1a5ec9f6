"""FedWeIT (Yoon et al., 2021): a layer is B * sigmoid(m) + A + sum of alpha_j * A_j of other clients.

Uploads: each round, the change of the shared B without the units of the least m, and which were sent; once a
task, the client's own sparse A, which the other clients get.
"""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from secure_fcil.methods import averaging
from secure_fcil.methods.averaged import Averaged, Step, with_body
from secure_fcil.methods.classifier import Classifier, largest, trainable
from secure_fcil.methods.interface import Context, Exchange, State, Totals, entries
from secure_fcil.methods.per_task import PerTask, first_rows
from secure_fcil.methods.settings.baselines import FedWeitSettings
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.rows import Each

SENT, ADAPTIVE, FOREIGN = averaging.EXTRA + "sent ", "adaptive weights", "foreign."
_OPEN = 3.0


class _Scales(nn.Module):
    """Multiplies dimension 1 by weights of its own, or by their sigmoids."""

    def __init__(self, start: Tensor, *, gate: bool) -> None:
        super().__init__()
        self.weight, self._gate = nn.Parameter(start), gate

    def factors(self, ndim: int) -> Tensor:
        return (self.weight.sigmoid() if self._gate else self.weight).view(-1, *[1] * (ndim - 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors(x.ndim - 1)


class Decomposed(nn.Module):
    """Made of plain layers side by side, whose gradients DP-SGD can clip without writing them out."""

    def __init__(self, base: Any, foreign: Tensor) -> None:
        super().__init__()
        self.base, self.adaptive, device = base, copy.deepcopy(base), base.weight.device
        self.adaptive.bias = None
        nn.init.zeros_(self.adaptive.weight)
        self.mask = _Scales(torch.full((len(base.weight),), _OPEN, device=device), gate=True)
        self.attention = _Scales(torch.zeros(len(foreign), device=device), gate=False)
        self.foreign = copy.deepcopy(self.adaptive)
        self.foreign.weight = nn.Parameter(foreign.flatten(0, 1).to(device), requires_grad=False)
        self.attention.requires_grad_(len(foreign) > 0)
        self._axis = -1 if isinstance(base, nn.Linear) else 1

    def forward(self, x: Tensor) -> Tensor:
        own = self.mask(self.base(x).movedim(self._axis, 1)).movedim(1, self._axis) + self.adaptive(x)
        if not (count := len(self.attention.weight)):
            return own
        others = self.foreign(x).movedim(self._axis, 1).unflatten(1, (count, -1))
        return own + self.attention(others).sum(1).movedim(1, self._axis)

    def shared(self) -> Tensor:
        return self.base.weight * self.mask.factors(self.base.weight.ndim)

    def merged(self) -> State:
        """The plain layer that does the same."""
        others = self.foreign.weight.view(len(self.attention.weight), *self.base.weight.shape)
        weight = self.shared() + self.adaptive.weight + (others * self.attention.factors(others.ndim)).sum(0)
        return {"weight": weight} | (
            {} if self.base.bias is None else {"bias": self.base.bias * self.mask.factors(1)}
        )


class FedWeit(Averaged[FedWeitSettings]):
    Settings = FedWeitSettings
    summary = "Shared, own and other clients' weights for each client and task. Made for a known task id."
    protections = frozenset({"dp"})
    refusals: ClassVar = {
        "encryption": "each client's adaptive weights are passed on singly, and not as a sum"
    }

    def __init__(self, settings: FedWeitSettings, context: Context) -> None:
        super().__init__(settings, with_body(context, settings.hidden))
        self.layers = [
            name
            for name, layer in self.network(0, {}).features.named_modules(prefix="features")
            if type(layer) in (nn.Linear, nn.Conv2d)
            and layer.weight.requires_grad
            and getattr(layer, "groups", 1) == 1
        ]

    def rounds(self, task: int) -> list[Exchange]:
        sent = {SENT + name: Sum((len(self.initial[f"{name}.weight"]),), 2.0) for name in self.layers}
        return [
            Exchange(each.name, task, {**each.uploads, **sent}, each.reads, sampled=True)
            for each in super().rounds(task)
        ]

    def closing(self, task: int) -> list[Exchange]:
        uploads = {name: Each(tuple(self.initial[f"{name}.weight"].shape)) for name in self.layers}
        return [Exchange(ADAPTIVE, task, uploads)] if uploads else []

    def decomposed(self, step: Step) -> tuple[Classifier, dict[str, Decomposed]]:
        """The client's model in this task. Its foreign weights are those of the clients that follow it."""
        model, layers, clients = self.network(step.task, step.state), {}, self.context.clients
        places = [(step.data.client + offset) % clients for offset in range(1, clients)]
        for name in self.layers:
            known = [step.state[key] for place in places if (key := f"{FOREIGN}{place}.{name}") in step.state]
            known = known[: self.settings.foreign]
            foreign = torch.stack(known) if known else step.state[f"{name}.weight"][None][:0]
            layers[name] = Decomposed(model.get_submodule(name), foreign)
            if int(step.local.get("task", -1)) == step.task:
                layers[name].load_state_dict(entries(step.local, f"own.{name}."), strict=False)
            model.set_submodule(name, layers[name])
        return model, layers

    def upload(self, step: Step) -> State:
        model, layers = self.decomposed(step)
        if step.exchange.name == ADAPTIVE:
            return self._conclude(step, layers)
        earlier = [own for task in range(step.task) if (own := entries(step.local, f"task {task}."))]
        past = [{name: value.to(self.context.device) for name, value in own.items()} for own in earlier]

        def sparsity() -> Tensor:
            sizes = [layer.adaptive.weight.abs().sum() for layer in layers.values()]
            # An old task's A is whatever restores its stored weights, so its L1 norm measures B's drift.
            # One task, drawn anew for each step, stands for all.
            for own in [past[int(torch.randint(len(past), ()))]] if past else ():
                for name, layer in layers.items():
                    restoring = own[f"{name}.weight"] - layer.base.weight * own[f"{name}.gate"]
                    sizes.append(len(past) * restoring.abs().sum())
            return self.settings.sparsity_weight * torch.stack(sizes).sum()

        step.fit(
            model, lambda x, y: step.masked_cross_entropy(model(x), y), penalty=sparsity if layers else None
        )
        step.local["task"] = torch.tensor(step.task)
        for name, layer in layers.items():
            own = {part: value for part, value in trainable(layer).items() if not part.startswith("base.")}
            step.local.update({f"own.{name}.{part}": value.detach().cpu() for part, value in own.items()})
            model.set_submodule(name, layer.base)
        update = averaging.weighted_update(step.exchange, step.state, model.state_dict(), step.local)
        for name, layer in layers.items():
            gates = layer.mask.factors(1).detach().cpu()
            sent = largest(gates, torch.ones_like(gates, dtype=torch.bool), 1 - self.settings.unsent)
            update[f"{name}.weight"].movedim(0, -1).mul_(sent)
            update[SENT + name] = sent * update[averaging.SHARE]
        return update

    @torch.no_grad()
    def _conclude(self, step: Step, layers: dict[str, Decomposed]) -> State:
        own, uploads = {name: step.state[name] for name in self.initial}, {}
        for name, layer in layers.items():
            own |= {f"{name}.{part}": value.cpu() for part, value in layer.merged().items()}
            own[f"{name}.gate"] = layer.mask.factors(layer.base.weight.ndim).cpu()
            uploads[name] = nn.functional.hardshrink(layer.adaptive.weight, self.settings.threshold).cpu()
        step.local.update({f"task {step.task}.{name}": value for name, value in own.items()})
        return uploads

    def combine(self, exchange: Exchange, state: State, totals: Totals) -> State:
        if exchange.name == ADAPTIVE:
            return {
                f"{FOREIGN}{place}.{name}": own[name] for place, own in totals.rows.items() for name in own
            }
        changes = super().combine(exchange, state, totals)
        for name in self.layers:
            # Each unit is averaged over the clients that sent it.
            senders = totals[SENT + name]
            change = totals[f"{name}.weight"].movedim(0, -1) / senders.masked_fill(senders == 0, 1)
            changes[f"{name}.weight"] = state[f"{name}.weight"] + change.movedim(-1, 0).float()
        return changes

    def predictor(self, task: int, state: State) -> None:
        return None

    def personal_predictor(self, task: int, state: State, local: State, client: int) -> nn.Module:
        def own(step: int) -> nn.Module:
            return self.network(
                step, entries(local, f"task {step}.") or first_rows(self.context, step, state)
            )

        return PerTask(self.context, task, own)
