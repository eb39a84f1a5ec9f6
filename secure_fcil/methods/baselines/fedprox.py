"""FedProx (Li et al., 2020): local training is pulled back towards the weights of the round's start."""

import torch

from secure_fcil.methods.averaged import Averaged, Step
from secure_fcil.methods.classifier import Classifier, trainable
from secure_fcil.methods.settings.baselines import FedProxSettings


class FedProx(Averaged[FedProxSettings]):
    Settings = FedProxSettings
    summary = "FedAvg with a proximal term against client drift. It forgets."
    max_gradient_norm = None

    def train(self, model: Classifier, step: Step) -> None:
        pairs = [(weight, weight.detach().clone()) for weight in trainable(model).values()]

        def proximal() -> torch.Tensor:
            return (
                self.settings.mu / 2 * torch.stack([(w - start).square().sum() for w, start in pairs]).sum()
            )

        step.fit(model, lambda x, y: step.cross_entropy(model(x), y), penalty=proximal)
