"""LGA (Dong et al., 2023): GLFC with the losses evened out for each old task, and a more wary proxy."""

import torch
from torch import Tensor

from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.proxy import Proxied, even_within
from secure_fcil.methods.settings.baselines import LgaSettings

_COPIES = 5


class Lga(Proxied[LgaSettings]):
    Settings = LgaSettings
    summary = "GLFC with gradients evened out for each old task, in the distillation too."

    def losses(self, hard: Tensor, soft: Tensor, errors: Tensor, old_tasks: Tensor, task: int) -> Tensor:
        return even_within(errors ** (task / (task + 1)), old_tasks).clamp(0.5, 5) * (hard + soft)

    def score(self, model: Classifier, features: Tensor, rows: Tensor, progress: float) -> Tensor:
        if progress <= self.settings.warm_up:
            return features.new_zeros(())
        copies = features.repeat(_COPIES, 1)
        noised = copies + features.std(0, correction=0) * torch.randn_like(copies)
        return super().score(model, noised, rows.repeat(_COPIES), progress)
