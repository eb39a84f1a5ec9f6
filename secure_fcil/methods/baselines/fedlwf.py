"""Learning without Forgetting (Li and Hoiem, 2016): on new records, old logits follow the old model."""

from torch import Tensor

from secure_fcil.methods.averaged import Averaged, Step, distillation
from secure_fcil.methods.classifier import Classifier
from secure_fcil.methods.settings.baselines import LwfSettings


class FedLwf(Averaged[LwfSettings]):
    Settings = LwfSettings
    summary = "Distils the last task's model on the new records."
    keeps_teacher = True

    def train(self, model: Classifier, step: Step) -> None:
        teacher = self.teacher(step) if step.task else None
        weight = self.settings.distillation(private=self.context.private)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            losses = step.masked_cross_entropy(logits := model(x), y)
            if teacher is None:
                return losses
            return losses + weight * distillation(logits, teacher(x))

        step.fit(model, loss)
