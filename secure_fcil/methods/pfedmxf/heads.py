"""Linear classifiers solved from summed statistics, which no split of the records among clients changes."""

import torch
from torch import Tensor, nn

from secure_fcil.methods import ridge
from secure_fcil.methods.class_sums import NAME as CLASS_SUMS
from secure_fcil.methods.class_sums import ClassSums, class_sum_release, class_sum_upload, sum_by_class
from secure_fcil.methods.interface import Context, State, Totals
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import PrivateData, Statistic

GRAM_NOISE = "Gram noise"
# The mean logit of a record's own class. A softmax of least-squares scores is about calibrated there.
_OWN_LOGIT = 8.0


class Moments:
    """The release of a task's Gram matrix and class sums. With `once`, no record counts in two tasks."""

    def __init__(self, context: Context, width: int, *, share: float, once: bool) -> None:
        self._context, self._width = context, width
        # The Gram matrix's budget against the class sums': more classes leave fewer records in each sum.
        odds = (5 / context.planned_classes) ** 0.5
        sums = class_sum_release(share / (1 + odds))
        suffix = "" if once else ", refitted"
        self._gram = Statistic(name=ridge.GRAM + suffix, share=sums.share * odds, once=once)
        self._sums = Statistic(name=sums.name + suffix, share=sums.share, clip_norm=sums.clip_norm, once=once)
        self.reads = (self._gram, self._sums)

    def uploads(self, task: int) -> dict[str, Sum]:
        triangle = self._context.record_sum(self._width * (self._width + 1) // 2)
        return {ridge.GRAM: triangle, **class_sum_upload(self._context, task, self._width)}

    def measure(self, task: int, data: PrivateData, encoder: nn.Module) -> State:
        gram = data.sum(self._gram, lambda x, _: (features := encoder(x), features))
        sums = sum_by_class(data, self._sums, encoder, self._context.curriculum.tasks[task])
        # The mean of the two halves has half the noise variance of either.
        return {ridge.GRAM: ridge.pack((gram + gram.T) / 2), **sums}

    def own_counts(self, data: PrivateData, upload: State) -> Tensor:
        """The client's records of each of the task's classes, read back from what `measure` returned."""
        sums, noise_std = ClassSums.of(upload), data.noise_std(self._sums)
        # Under DP each row was weighted, and its noise with it.
        return sums.counts * noise_std / sums.noise_variance.sqrt() if noise_std else sums.counts

    def totals(self, totals: Totals) -> State:
        variance = torch.tensor(totals.noise_std[self._gram.name] ** 2 / 2, dtype=torch.float64)
        return {ridge.GRAM: totals[ridge.GRAM], GRAM_NOISE: variance, CLASS_SUMS: totals[CLASS_SUMS]}


def solve(moments: State, penalty: float) -> Tensor:
    """Weights whose outputs are logits: ridge regression, with each class's scores given the same spread."""
    sums = ClassSums.of(moments)
    if noise_std := float(moments[GRAM_NOISE].sqrt()):
        weights = ridge.solve_noisy(moments[ridge.GRAM], noise_std, sums, penalty)
    else:
        weights = ridge.solve(moments[ridge.GRAM], sums.features, penalty)
        weights /= (weights * sums.features).sum(1, keepdim=True).clamp(min=1e-100).sqrt()
    own_score = (weights * sums.features).sum() / sums.counts.maximum(sums.features.norm(dim=1)).sum()
    return (weights * _OWN_LOGIT / own_score if own_score > 0 else weights).float().contiguous()
