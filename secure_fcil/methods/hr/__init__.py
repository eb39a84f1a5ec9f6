"""HR, Hybrid Rehearsal (Khademi Nori, Kim and Wang, 2025): replay from stored codes and from centroids.

Uploads: once a task, the record count and each class's sum and count; each round, the weighted update of
the autoencoder. Stored codes never leave a client.

Departures from the paper, with reasons in docs/hr.md: replayed examples are centred on their class's mean
and get noise; the loss has a term against the other centroids; distillation is on replayed examples only.
"""

from secure_fcil.methods.hr.method import HybridRehearsal

__all__ = ["HybridRehearsal"]
