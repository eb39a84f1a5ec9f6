"""How many bits float32 products keep.

On a GPU torch rounds the operands of convolutions to TF32's 10 bits by default, and a program may ask the
same of matrix products. That is coarser than the margins of clipping, of dFIL and of their checks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_precision(*, except_cudnn: bool = False) -> Iterator[None]:
    """Keep all of float32's bits in the block, in every thread, whatever the caller has set."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    wanted = dict.fromkeys((backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn), "ieee")
    wanted |= dict.fromkeys((cudnn.conv, cudnn.rnn), "tf32" if except_cudnn else "ieee")
    with ExitStack() as undo:
        for kind in wanted:
            undo.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # A model may read these older settings, which raise an error unless they agree with the newer ones.
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = except_cudnn
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kind, precision in wanted.items():
            kind.fp32_precision = precision
        yield
