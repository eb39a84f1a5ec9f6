"""Time a DP-SGD step beside Opacus's two modes and a step without privacy: `python -m benchmarks.dpsgd`.

Every step includes the SGD update. Ours draws cryptographic noise; Opacus draws from torch's faster, seeded
generator. The contenders take turns on copies of one model, and each figure is a median.
"""

import argparse
import copy
import json
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from secure_fcil.config import ModelConfig
from secure_fcil.data.schema import Schema
from secure_fcil.models.backbones import build_backbone
from secure_fcil.privacy.dpsgd.gradient import set_private_gradient
from secure_fcil.privacy.noise import NoiseSource

CLASSES = 100
CLIP_NORM = 1.0
NOISE_MULTIPLIER = 1.0
LEARNING_RATE = 0.01

Step = Callable[[], None]


def build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "mlp":
        return nn.Sequential(nn.Linear(384, 1024), nn.GELU(), nn.Linear(1024, CLASSES)), (384,)
    schema = Schema("image", (3, 32, 32), tuple(map(str, range(CLASSES))))
    backbone = build_backbone(ModelConfig(backbone=name), schema, seed=0)
    return nn.Sequential(backbone.module, nn.Linear(backbone.features, CLASSES)), schema.shape


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)


def usual_step(
    model: nn.Module, criterion: Callable, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor
) -> Step:
    def step() -> None:
        criterion(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def non_private(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    return usual_step(model, cross_entropy, sgd(model), x, y)


def opacus_default(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    optimizer = DPOptimizer(
        sgd(model), noise_multiplier=NOISE_MULTIPLIER, max_grad_norm=CLIP_NORM, expected_batch_size=len(x)
    )
    return usual_step(GradSampleModule(model), cross_entropy, optimizer, x, y)


def opacus_ghost(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP_NORM, use_ghost_clipping=True)
    optimizer = DPOptimizerFastGradientClipping(
        sgd(model), noise_multiplier=NOISE_MULTIPLIER, max_grad_norm=CLIP_NORM, expected_batch_size=len(x)
    )
    return usual_step(
        wrapped, DPLossFastGradientClipping(wrapped, optimizer, nn.CrossEntropyLoss()), optimizer, x, y
    )


def secure_fcil(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    optimizer, noise = sgd(model), NoiseSource()

    def step() -> None:
        set_private_gradient(
            model,
            lambda x, y: cross_entropy(model(x), y, reduction="none"),
            [(x, y)],
            clip_norm=CLIP_NORM,
            noise_multiplier=NOISE_MULTIPLIER,
            divisor=len(x),
            noise=noise,
        )
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


CONTENDERS = {make.__name__: make for make in (non_private, opacus_default, opacus_ghost, secure_fcil)}


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Median milliseconds a step for each contender, and how ours compares."""
    torch.manual_seed(0)
    model, shape = build(name)
    x, y = torch.rand(options.batch_size, *shape), torch.randint(CLASSES, (options.batch_size,))
    steps = {
        key: make(copy.deepcopy(model), x, y) for key, make in CONTENDERS.items() if key not in options.skip
    }
    clock = time.process_time if options.cpu_time else time.perf_counter
    times: dict[str, list[float]] = {key: [] for key in steps}
    for _ in range(options.repeats):
        for key, step in steps.items():
            step()  # Untimed, so that nobody pays for the caches that the contender before it emptied.
            start = clock()
            step()
            times[key].append(1000 * (clock() - start))
    medians = {key: statistics.median(values) for key, values in times.items()}
    ours = medians["secure_fcil"]
    return (
        {f"{key}_ms": value for key, value in medians.items()}
        | {f"speedup_over_{key}": value / ours for key, value in medians.items() if key.startswith("opacus")}
        | {"cost_over_non_private": ours / medians["non_private"]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["cnn", "mlp", "resnet18"], default=["cnn", "mlp"])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    parser.add_argument(
        "--skip", nargs="+", choices=["opacus_default"], default=[], help="it holds every record's gradient"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.filterwarnings("ignore", message="Full backward hook")  # Opacus's hooks cause it.

    results = {name: measure(name, options) for name in options.models}
    first = results[options.models[0]]
    print(f"{f'batch {options.batch_size}':<30}" + "".join(f"{name:>10}" for name in results))
    for figure in first:
        print(f"{figure:<30}" + "".join(f"{result[figure]:>10.2f}" for result in results.values()))
    speedup = min(value for key, value in results.get("cnn", first).items() if key.startswith("speedup"))
    print(json.dumps({"speedup": speedup, **vars(options), "torch": torch.__version__, "models": results}))


if __name__ == "__main__":
    main()
