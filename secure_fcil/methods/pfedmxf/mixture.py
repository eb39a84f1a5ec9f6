"""Prediction without a task id: p(c | x) is the sum over tasks t of p(t | x) p(c | x, t)."""

import torch
from torch import Tensor, nn


class Scorer(nn.Module):
    """Logits from an encoder and a linear head. `rows` are its classes' places among all classes seen."""

    weight: Tensor
    rows: Tensor

    def __init__(self, encoder: nn.Module, weight: Tensor, rows: list[int]) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("weight", weight)
        self.register_buffer("rows", torch.tensor(rows))

    def forward(self, x: Tensor) -> Tensor:
        return self.encoder(x) @ self.weight.T


class Mixture(nn.Module):
    """Log-probabilities of all classes seen. A task's probability is the router's for its classes.

    A class that is in several tasks divides its probability among them. `log_prior` is added to all logits.
    """

    log_prior: Tensor
    visits: Tensor

    def __init__(self, router: Scorer, experts: list[Scorer], log_prior: Tensor) -> None:
        super().__init__()
        self.router, self.experts = router, nn.ModuleList(experts)
        self.register_buffer("log_prior", log_prior)
        self.register_buffer("visits", torch.cat([expert.rows for expert in experts]).bincount())

    def forward(self, x: Tensor) -> Tensor:
        routed = (self.router(x) + self.log_prior).log_softmax(1) - self.visits.log()
        scores = torch.full_like(routed, -torch.inf)
        for expert in self.experts:
            rows = expert.get_buffer("rows")
            within = (expert(x) + self.log_prior[rows]).log_softmax(1)
            scores[:, rows] = scores[:, rows].logaddexp(routed[:, rows].logsumexp(1, keepdim=True) + within)
        return scores
