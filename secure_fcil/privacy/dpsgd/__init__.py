"""DP-SGD: per-record clipping and noise (`gradient`), and the check of a model and its loss (`preflight`)."""
