"""TagFed, from "Traceable Federated Continual Learning" (CVPR 2024): a sub-network for each task on every
client, and a model for each task on the server, distilled into each other.

Uploads: each round, for some records of each class, the noised feature map, the logits computed from it and
the label. No client's weights are sent.

Departures from the paper, with reasons in docs/tagfed.md: the server's models are broadcast in place of its
logits, and take part in training and prediction; losses allow for the classes that a client lacks.
"""

from secure_fcil.methods.tagfed.method import TagFed

__all__ = ["TagFed"]
