"""Attacks any encoder, on records that the caller gives."""

import math
import time
from collections.abc import Mapping

import torch
from torch import Tensor

from attacks import bounds
from attacks.attackers.priors import Prior
from attacks.attackers.view import Function, Release, View, batch_size, in_batches
from attacks.findings import result_of
from attacks.options import Options
from attacks.scoring import Scorer
from attacks.targets.encodings import Attack, finding_of
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.federation.compute import reproducible
from secure_fcil.privacy import dfil as mechanism
from secure_fcil.progress import Display
from secure_fcil.reporting.attack_result import AttackResult

Labelled = tuple[Tensor, Tensor]

_GALLERY = 500
_MAX_RELEASES = 64


def attack_encoder(
    encoder: Function,
    victims: object,
    auxiliary: object,
    dfil: float | None,
    releases: int,
    decoder: Function | None,
    own: Mapping[str, Attack],
    options: Options,
    seed: int,
    shown: Display,
) -> AttackResult:
    started = time.monotonic()
    if not (dfil is None or (isinstance(dfil, int | float) and 0 < dfil < math.inf)):
        raise ConfigError(f"dfil = {dfil!r} is wrong: give a positive number, or None for no noise.")
    if releases not in range(1, _MAX_RELEASES + 1):
        raise ConfigError(f"releases = {releases!r} is wrong: give a whole number from 1 to {_MAX_RELEASES}.")
    (x, labels), (others, other_labels) = _records(victims, "victims"), _records(auxiliary, "auxiliary")
    if x.shape[1:] != others.shape[1:]:
        raise DataError(
            f"The victims have shape {list(x.shape[1:])}, and the auxiliary records {list(others.shape[1:])}."
        )
    pixels = x.ndim == 4 and all(0 <= float(part.min()) <= float(part.max()) <= 1 for part in (x, others))
    with reproducible(seed, "attack", threads=torch.get_num_threads(), device=x.device):
        spare = min(max(0, _GALLERY - len(x)), len(others) // 4)
        decoys, known = torch.randperm(len(others))[: spare + options.auxiliary].tensor_split([spare])
        prior = Prior.without(others[known], other_labels[known], pixels, x)
        noise_std = _noise_std(encoder, x, dfil) if dfil else 0.0
        release = (lambda part: mechanism.release(encoder, part, noise_std)) if dfil else encoder
        everyone = torch.ones(len(x), dtype=torch.bool, device=x.device)
        made = [Release(encoder, in_batches(release, x), noise_std, everyone) for _ in range(releases)]
        view = View(made, labels, prior, decoder, options.effort)
        found = finding_of(
            [view], Scorer(x, others[decoys], pixels), "The encodings and the encoder", options, own, shown
        )
        fields = {"findings": [found], **bounds.beside([view], dfil and dfil * releases, options.prior_std)}
    return result_of("latents", fields, options, started, public=False, show_records=True)


def _records(given: object, name: str) -> Labelled:
    """Inputs, or a tuple of inputs and whole-number labels."""
    try:
        inputs, labels = given if isinstance(given, tuple) else (given, None)
        x = torch.as_tensor(inputs).detach()
        y = (torch.zeros(len(x)) if labels is None else torch.as_tensor(labels)).to(x.device, torch.int64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be an array, or a tuple of one and its whole-number labels.") from error
    x = x / 255 if x.dtype == torch.uint8 else x.float()
    if x.ndim < 2 or not x.numel() or not x.isfinite().all() or y.shape != (len(x),):
        raise DataError(
            f"{name} must hold at least one record, with finite values and at most one label each."
        )
    return x, y


def _noise_std(encoder: Function, x: Tensor, dfil: float) -> float:
    """The least that holds every victim to `dfil`: exact traces, and none of a run's rounding up."""
    mechanism.check_encoder(encoder, x[: batch_size(x)])
    largest = max(float(mechanism.exact_traces(encoder, part).max()) for part in x.split(batch_size(x)))
    return math.sqrt(largest / (x[0].numel() * dfil))
