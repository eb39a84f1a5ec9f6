"""The conditions under which a step runs, so that it gives the same bits in any process."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from secure_fcil.models.precision import full_precision
from secure_fcil.models.seeding import seeded

# Torch's generator belongs to the whole process, so in-process clients take turns.
_TURN = threading.RLock()
# Torch's own choice, which follows OMP_NUM_THREADS. On a busy machine more threads are far slower.
_MOST_THREADS = torch.get_num_threads()


def cores() -> int:
    return os.process_cpu_count() or 1


def thread_share(side_by_side: int) -> int:
    return max(1, min(_MOST_THREADS, cores() // side_by_side))


@contextmanager
def reproducible(*seed: object, threads: int, device: torch.device) -> Iterator[None]:
    """Seed torch from `seed` and fix its thread count, which decides the order of floating-point sums."""
    number = int.from_bytes(hashlib.sha256(repr(seed).encode()).digest()[:7])
    with _TURN, seeded(number, device), full_precision():
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
            # Client processes share the GPU, and an idle one would keep all that its last step took.
            torch.cuda.empty_cache()
