"""Time dFIL calibration beside one JVP per input value: `python -m benchmarks.dfil`.

The peer is how the dFIL authors evaluate a trace: a forward-mode product for each input value, over a batch
of images. It is timed on one batch of the size that suits it best, and the two are compared per image. Our
time covers all of `calibrate`, with its check of the encoder. Exact traces of every image then judge the
result; they take most of the run.
"""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from secure_fcil.privacy.dfil import calibrate, exact_traces

SHAPE = (3, 32, 32)
DFIL = 1.0
PEER_BATCH_SIZES = (1, 2, 4, 8, 16, 32)

Result = TypeVar("Result")


def build_encoder() -> nn.Module:
    """Two convolutions, of which the second compresses to 2,048 values, as many as TagFed uploads."""
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.GELU(), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(32, 8, 3, padding=1)).requires_grad_(False).eval()


def made_up_images(count: int) -> Tensor:
    """Smooth images in [0, 1]. Normalisation makes the trace depend on their contrast and brightness."""
    patterns = interpolate(torch.rand(count, 3, 6, 6), SHAPE[1:], mode="bilinear")
    contrast = 0.2 + 0.8 * torch.rand(count, 1, 1, 1)
    return contrast * patterns + (1 - contrast) * torch.rand(count, 1, 1, 1)


def jvp_traces(encoder: nn.Module, x: Tensor, values: int) -> Tensor:
    traces = torch.zeros(len(x), dtype=torch.float64)
    for value in range(values):
        direction = torch.zeros_like(x)
        direction.view(len(x), -1)[:, value] = 1
        column = torch.func.jvp(encoder, (x,), (direction,))[1]
        traces += column.flatten(1).square().sum(1)
    return traces


def measure(options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(options.seed)
    encoder, images, values = build_encoder(), made_up_images(options.images), math.prod(SHAPE)
    clock = time.process_time if options.cpu_time else time.perf_counter

    def per_image(work: Callable[[], Result], count: int) -> tuple[Result, float]:
        start = clock()
        return work(), 1000 * (clock() - start) / count

    # Untimed, so that neither pays for torch's first-use set-up.
    jvp_traces(encoder, images[:1], 4)
    calibrate(encoder, [images[:1]], dfil=DFIL)
    few = min(
        (images[:size] for size in PEER_BATCH_SIZES),
        key=lambda x: per_image(lambda: jvp_traces(encoder, x, 32), len(x))[1],
    )
    peer, peer_ms = per_image(lambda: jvp_traces(encoder, few, values), len(few))
    batches = images.split(options.batch_size)
    calibration, ours_ms = per_image(lambda: calibrate(encoder, batches, dfil=DFIL), len(images))
    exact, exact_ms = per_image(lambda: exact_traces(encoder, images), len(images))
    torch.testing.assert_close(exact[: len(few)], peer, rtol=1e-4, atol=0)

    true_dfil = exact.numpy() / (values * calibration.noise_std**2)
    return {
        "speedup": peer_ms / ours_ms,
        "jvp_ms_per_image": peer_ms,
        "jvp_batch_size": len(few),
        "exact_ms_per_image": exact_ms,
        "calibrate_ms_per_image": ours_ms,
        "trace_spread": float(exact.max() / exact.min()),
        "records_over_target": int((true_dfil > DFIL).sum()),
        "records_over_their_bound": int((true_dfil > calibration.record_dfil).sum()),
        "noise_ratio": math.sqrt(DFIL / true_dfil.max()),
        "mean_bound_ratio": float((calibration.record_dfil / true_dfil).mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the images")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    figures = measure(options)
    for figure, value in figures.items():
        print(f"{figure:<30}{value:>10.4g}")
    print(json.dumps({**figures, **vars(options), "torch": torch.__version__}))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*torch.jit.script")  # From the peer's forward mode.
    main()
