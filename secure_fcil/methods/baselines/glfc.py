"""GLFC (Dong et al., 2022): exemplars, losses evened out for old and new classes, and a proxy's teacher."""

from torch import Tensor

from secure_fcil.methods.proxy import Proxied, even_within
from secure_fcil.methods.settings.baselines import GlfcSettings


class Glfc(Proxied[GlfcSettings]):
    Settings = GlfcSettings
    summary = "Replays records with evened-out gradients. A proxy rebuilds records to pick the teacher."

    def losses(self, hard: Tensor, soft: Tensor, errors: Tensor, old_tasks: Tensor, task: int) -> Tensor:
        return (even_within(errors, old_tasks >= 0) * hard + soft) / 2
