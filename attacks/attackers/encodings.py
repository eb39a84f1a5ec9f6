"""The attacks on latent codes and feature maps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from attacks.attackers.inverter import Inverter
from attacks.attackers.optimiser import minimise, most_probable, squared
from attacks.attackers.priors import Spread
from attacks.attackers.view import View, batch_size, in_batches

LEAST_SQUARES = "least squares, no prior"
WITH_PRIOR = "optimisation with a prior"

_STEPS, _STEPS_WITHOUT_NOISE = 150, 400
# Beside the noise, an attacker allows for this error, as a share of the encodings' deviation. It allows
# more of it along their main components, which conditions the search. The power is found by trial.
_PRECISION, _POWER = 1e-3, 0.7
_SPREAD_RECORDS, _BLEND_RECORDS = 4096, 32
_STRETCHES = (1.0, 1.25, 1.5, 2.0, 3.0, 4.5, 7.0)


class Attacker:
    """Its methods take any view through the same encoders as the one that it was made for."""

    def __init__(self, view: View) -> None:
        self._view, prior = view, view.prior
        self._blind = all(prior.hides_scale(release.encoder) for release in view.releases)
        self._spreads, self._variances = [], []
        for release in view.releases:
            codes = in_batches(release.encoder, prior.x[:_SPREAD_RECORDS])
            self._spreads.append(Spread.of(codes - codes.mean(0)))
            self._variances.append(float(codes.var(0).mean()) + 1e-20)

    def guesses(self) -> Iterator[tuple[str, Tensor]]:
        """Each attack's name and reconstructions."""
        view = self._view
        yield LEAST_SQUARES, self.least_squares(view)
        yield WITH_PRIOR, self.with_prior(view)
        if view.decoder:
            yield "the model's own decoder", _decoded(view, view.decoder)
        inverter = Inverter(view)
        yield "learned inverter", inverter(view)
        yield "inverter, refined", self.refined(view, inverter)
        yield "inverter, stretched", _stretched(view, inverter)

    def least_squares(self, view: View) -> Tensor:
        """Unbiased if the encoders are linear and of full rank, so it is not even kept to a pixel's range."""

        def fit(part: View, start: Tensor) -> Tensor:
            weights = [1 / (each.noise_std or 1) for each in part.releases]
            weighers = [partial(torch.mul, other=weight) for weight in weights]
            return minimise(lambda x: (x, _misfit(part, weighers, x)), start, view.effort * 2 * _STEPS)

        return _in_parts(fit, view, view.prior.mean.expand(len(view.labels), *view.prior.mean.shape))

    def with_prior(self, view: View, centres: Tensor | None = None, spread: Spread | None = None) -> Tensor:
        """The most probable inputs: by default, under a Gaussian around each class's mean."""
        weighers, noisiness = [], []
        for release, codes, variance in zip(view.releases, self._spreads, self._variances, strict=True):
            stds = torch.cat([codes.stds, codes.stds.new_tensor([codes.rest])])
            allowed = (
                release.noise_std**2 + _PRECISION**2 * variance * (stds**2 / variance) ** _POWER
            ).sqrt()
            weighers.append(Spread(codes.directions, allowed[:-1], float(allowed[-1])).whiten)
            noisiness.append(release.noise_std / variance**0.5)
        spread, steps = spread or view.prior.spread, _STEPS if any(noisiness) else _STEPS_WITHOUT_NOISE
        resolution = max(spread.rest, min(noisiness) * float(view.prior.x[:256].var(0).mean().sqrt()))
        search = partial(
            most_probable, steps=view.effort * steps, blind=self._blind, spread=spread, resolution=resolution
        )
        return _in_parts(
            lambda part, start: search(partial(_misfit, part, weighers), start, view.prior),
            view,
            view.prior.centres(view.labels) if centres is None else centres,
        )

    def refined(self, view: View, inverter: Inverter) -> Tensor:
        """Optimisation with the inverter's own errors as the prior.

        That counts the releases twice, so the step is shortened to what does best on auxiliary records.
        """
        spread = Spread.of(inverter.errors())

        def step(of: View) -> tuple[Tensor, Tensor]:
            start = inverter(of)
            return start, self.with_prior(of, start, spread) - start

        x, labels = (part[:_BLEND_RECORDS] for part in inverter.checks)
        start, move = step(view.of_records(x, labels, noise=True))
        length = ((x - start) * move).sum() / (move.square().sum() + 1e-20)
        start, move = step(view)
        return start + length.clamp(0, 1) * move


def _misfit(view: View, weighers: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    terms = [
        squared(weigh(release.encoder(x[release.present]) - release.values[release.present])) / 2
        for release, weigh in zip(view.releases, weighers, strict=True)
        if release.present.any()
    ]
    return torch.stack(terms).sum()


def _in_parts(fit: Callable[[View, Tensor], Tensor], view: View, starts: Tensor) -> Tensor:
    size = batch_size(starts)
    parts = (slice(first, first + size) for first in range(0, len(starts), size))
    return torch.cat([fit(view.subset(rows), starts[rows]) for rows in parts])


def _decoded(view: View, decoder: Callable[[Tensor], Tensor]) -> Tensor:
    """The mean over a record's releases. A decoder of scaled features gets the gain that suits the prior."""
    first, prior = view.releases[0], view.prior
    each = torch.stack([in_batches(decoder, release.values).flatten(1) for release in view.releases], dim=1)
    mean = (each * view.present[..., None]).sum(1) / view.present.sum(1, keepdim=True)
    if not prior.pixels:
        rebuilt = in_batches(lambda x: decoder(first.encoder(x)), sample := prior.x[:256]).view_as(sample)
        mean *= (rebuilt * sample).sum() / (rebuilt.square().sum() + 1e-20)
    return prior.clamped(mean.view(-1, *prior.mean.shape))


def _stretched(view: View, inverter: Inverter) -> Tensor:
    """The least error comes from staying near the class's mean, but telling records apart does not.

    So the step from the mean is lengthened by the factor that re-identifies the most auxiliary records.
    """
    x, labels = inverter.checks
    centres = view.prior.centres(labels)
    steps, own = x - inverter.errors() - centres, torch.arange(len(x), device=x.device)

    def hits(factor: float) -> int:
        return int((torch.cdist((centres + factor * steps).flatten(1), x.flatten(1)).argmin(1) == own).sum())

    return view.prior.centres(view.labels).lerp(inverter(view), max(_STRETCHES, key=hits))
