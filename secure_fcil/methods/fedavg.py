"""FedAvg (McMahan et al., 2017), with a head that grows. Nothing in it guards against forgetting.

Uploads: once a task, the record count; each round, the weight update times the client's share of records.
"""

from secure_fcil.methods.averaged import Averaged
from secure_fcil.methods.settings.training import TrainingSettings


class FedAvg(Averaged[TrainingSettings]):
    Settings = TrainingSettings
    summary = "Averages locally trained weights. The baseline that forgets."
    max_gradient_norm = None
