"""pFedMxF (Zhang et al., CVPR 2025): spectral adapters on a frozen backbone, and a router over the tasks.

Uploads: once a task, the record count, the features' Gram matrix and their sum for each class; each round,
the weighted update of the task's spectrum and head; with `refit`, the two statistics again after the rounds.

This is built from the paper's abstract and supplement. docs/pfedmxf.md says what is this project's choice.
"""
