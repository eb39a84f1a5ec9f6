"""Seeds the generators that a step draws on, and no others.

`torch.manual_seed` formats a stack trace for each backend that is not in use, which outweighs a small step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The generators are as they were afterwards."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed, device)
        yield
