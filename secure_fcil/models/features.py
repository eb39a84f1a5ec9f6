"""Runs a frozen backbone over records once, and keeps the features on disk."""

import copy
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from secure_fcil.data.records import Records
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.files import cache_directory, write_atomically
from secure_fcil.models.backbones import Backbone, made_up_inputs
from secure_fcil.models.precision import full_precision
from secure_fcil.models.pretrained import Pretrained
from secure_fcil.models.resumable import write_rows

BATCH_PIXELS = 2**19
PROBE_RECORDS = 4
PROBE_TOLERANCE = 1e-4


def extract_features(
    backbone: Backbone,
    records: Records,
    device: torch.device,
    on_progress: Callable[[int, int], None] | None = None,
) -> Records:
    """The backbone's outputs as float32 records with the same labels. `on_progress` gets (done, total)."""
    if len(records) == 0:
        return Records.of(np.empty((0, backbone.features), np.float32), records.labels)
    report = on_progress or (lambda done, total: None)
    # A copy, so that the caller's module keeps its device and its mode.
    module = copy.deepcopy(backbone.module).to(device).eval()

    def encode(inputs: Tensor) -> np.ndarray:
        with torch.inference_mode(), full_precision():
            return module(inputs.to(device, torch.float32)).float().cpu().numpy()

    def features_from(done: int) -> Iterator[np.ndarray]:
        for part in records.subset(slice(done, None)).split(_batch_size(module, records)):
            report(done, len(records))
            inputs = part.read()[0]
            if isinstance(module, Pretrained) and (inputs.min() < 0 or inputs.max() > 1):
                raise DataError(
                    f"The backbone {backbone.name} takes pixels in [0, 1], and some are outside that range. "
                    "Store the images as uint8, or as floats in [0, 1] without normalising them."
                )
            yield _checked(encode(inputs), backbone, len(part))
            done += len(part)

    try:
        stem = cache_directory("features") / _key(backbone.module, records)
        with FileLock(stem.with_suffix(".lock")):
            path = _entry(stem, encode(_probe_inputs(records)))
            write_rows(path, (len(records), backbone.features), features_from)
    except OSError as error:
        raise DataError(
            f"The features could not be cached: {error}. "
            "Free some space, or set SECURE_FCIL_CACHE to a folder that you can write to."
        ) from error
    report(len(records), len(records))
    return Records.of(path, records.labels)


def _key(module: nn.Module, records: Records) -> str:
    digest = hashlib.sha256(f"{module!r} {len(records)}".encode())
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(
            tensor.detach()
            .cpu()
            .contiguous()
            .as_strided([tensor.numel()], [1])
            .view(torch.uint8)
            .numpy()
            .data
        )
    for part in records.split():
        # Stored pixels are a quarter of the size of what `read` makes of them.
        inputs = np.ascontiguousarray(part.read()[0].numpy() if part.transform else part.stored())
        digest.update(f"{inputs.dtype} {inputs.shape}".encode())
        digest.update(inputs.data)
    return digest.hexdigest()[:32]


def _probe_inputs(records: Records) -> Tensor:
    real = records.subset(np.linspace(0, len(records) - 1, PROBE_RECORDS).astype(int)).read()[0].float()
    return torch.cat([made_up_inputs(tuple(real.shape[1:]), 2), real])


def _entry(stem: Path, probe: np.ndarray) -> Path:
    """The entry of the module that gives these outputs: equal weights do not prove equal code.

    Outputs are compared, not just hashed, because their last bits change with the number of threads.
    """
    tolerance = PROBE_TOLERANCE * np.abs(np.nan_to_num(probe, posinf=0, neginf=0)).max(-1, keepdims=True)
    for path in sorted(stem.parent.glob(f"{stem.name}-*.probe")):
        stored = np.fromfile(path, np.float32)
        if stored.size == probe.size and np.allclose(
            stored.reshape(probe.shape), probe, rtol=0, atol=tolerance, equal_nan=True
        ):
            return path.with_suffix(".npy")
    path = stem.with_name(f"{stem.name}-{hashlib.sha256(probe.tobytes()).hexdigest()[:16]}.probe")
    write_atomically(path, [probe.tobytes()])
    return path.with_suffix(".npy")


def _batch_size(module: nn.Module, records: Records) -> int:
    """Activations, not inputs, fill the memory, so count the pixels that the layers see."""
    pixels = module.resolution**2 if isinstance(module, Pretrained) else math.prod(records.array.shape[2:])
    return max(1, min(1024, BATCH_PIXELS // pixels))


def _checked(features: np.ndarray, backbone: Backbone, count: int) -> np.ndarray:
    if features.shape != (count, backbone.features):
        raise ConfigError(
            f"The backbone {backbone.name} returns shape {list(features.shape)} for {count} inputs. "
            f"Return [{count}, {backbone.features}]: use flatten(1), since squeeze() drops a batch of one."
        )
    if not np.isfinite(features).all():
        raise DataError(
            f"The backbone {backbone.name} gives NaN or infinite features for some records. "
            "Check its weights, and that the inputs are finite and in the range that it expects."
        )
    return features
