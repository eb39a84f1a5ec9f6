"""Attacks on what a run released, the bounds beside them, and sweeps of privacy against accuracy."""
