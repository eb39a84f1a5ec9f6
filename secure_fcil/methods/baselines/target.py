"""TARGET (Zhang et al., 2023): old logits are distilled on inputs that a generator draws from the old model.

The aggregate step makes that pool from the global model alone, so it is post-processing under DP.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from secure_fcil.methods.averaged import Averaged, Step, distillation
from secure_fcil.methods.classifier import Classifier, grown_head, trainable
from secure_fcil.methods.interface import State
from secure_fcil.methods.settings.baselines import TargetSettings
from secure_fcil.models.generators import generator

POOL = "synthetic pool"
_NOISE, _STUDENT_TEMPERATURE = 64, 20.0


class Target(Averaged[TargetSettings]):
    Settings = TargetSettings
    summary = "Distils the last task's model on inputs that are synthesised from it."
    keeps_teacher = True

    def begin(self, task: int, state: State) -> State:
        pool = {POOL: self.synthesise(task - 1, state)[0].half()} if task else {}
        return super().begin(task, state) | pool

    def train(self, model: Classifier, step: Step) -> None:
        def loss(x: Tensor, y: Tensor) -> Tensor:
            return step.masked_cross_entropy(model(x), y)

        if not step.task:
            return step.fit(model, loss)
        teacher, pool = self.teacher(step), step.state[POOL].to(self.context.device)
        weight = self.settings.distillation(private=self.context.private)

        def synthetic() -> Tensor:
            x = pool[torch.randint(len(pool), (self.settings.batch_size,))].float()
            return weight * distillation(model(x), teacher(x)).mean()

        return step.fit(model, loss, penalty=synthetic)

    @torch.enable_grad()
    def synthesise(self, task: int, state: State) -> tuple[Tensor, Tensor]:
        """Inputs, and the classes that they were made to show."""
        context, settings = self.context, self.settings
        teacher = self.network(task, state).eval().requires_grad_(False)
        student = self.network(task, self.initial | grown_head(context, task, self.initial))
        maker, gaps = generator(_NOISE, context.input_shape).to(context.device), _watch_batch_norm(teacher)
        learning = torch.optim.SGD(trainable(student).values(), self.pace().plain, momentum=0.9)
        making, pool, wanted = torch.optim.Adam(maker.parameters(), 2e-3), [], []
        for done in range(settings.synthesis_rounds):
            noise = torch.randn(settings.synthesis_batch, _NOISE, device=context.device, requires_grad=True)
            labels = torch.randint(len(context.arrived(task)), (len(noise),), device=context.device)
            moving = torch.optim.Adam([noise], 1e-2)
            for _ in range(settings.synthesis_steps):
                gaps.clear()
                taught = teacher(x := maker(noise))
                loss = 0.5 * cross_entropy(taught, labels) + 10 * sum(gaps)
                if done > settings.warm_up_rounds:
                    # Towards inputs on which the student has the class but not yet the teacher's scores.
                    own = student.eval()(x)
                    loss = loss - (_divergence(own, taught) * (own.argmax(1) == taught.argmax(1))).mean()
                _descend(loss, making, moving)
            pool.append(maker(noise).detach())
            wanted.append(labels)
            for _ in range(settings.synthesis_steps if done >= settings.warm_up_rounds else 0):
                x = pool[int(torch.randint(len(pool), ()))]
                softened = (model(x) / _STUDENT_TEMPERATURE for model in (student.train(), teacher))
                _descend(_STUDENT_TEMPERATURE**2 * _divergence(*softened).mean(), learning)
        return torch.cat(pool).cpu(), torch.cat(wanted).cpu()


def _divergence(own: Tensor, taught: Tensor) -> Tensor:
    return kl_div(own.log_softmax(1), taught.log_softmax(1), reduction="none", log_target=True).sum(1)


def _descend(loss: Tensor, *optimizers: torch.optim.Optimizer) -> None:
    weights = [weight for optimizer in optimizers for weight in optimizer.param_groups[0]["params"]]
    loss.backward(inputs=weights)
    nn.utils.clip_grad_norm_(weights, 5.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _watch_batch_norm(model: nn.Module) -> list[Tensor]:
    """A list to which each BatchNorm adds how far a batch is from its running statistics."""
    gaps: list[Tensor] = []

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), 1, correction=0)
        stored = layer.get_buffer("running_mean"), layer.get_buffer("running_var")
        gaps.append((mean - stored[0]).norm() + (variance - stored[1]).norm())

    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.track_running_stats:
            layer.register_forward_pre_hook(watch)
    return gaps
