"""Product quantisation of feature maps, with codebooks that k-means fits from sums over all clients."""

import torch
from torch import Tensor
from torch.nn.functional import pad

ENTRIES = 256


def subvectors(features: Tensor, books: int) -> Tensor:
    """[records, positions, books, values]: the channels at each position, in equal parts."""
    vectors = features.reshape(*features.shape[:2], features.shape[2:].numel()).mT
    return pad(vectors, (0, -vectors.shape[2] % books)).unflatten(2, (books, -1))


def encode(features: Tensor, codebooks: Tensor) -> Tensor:
    """One byte for each position and codebook."""
    parts = subvectors(features, len(codebooks))
    nearness = parts.flatten(0, 1).transpose(0, 1) @ codebooks.mT
    nearness -= codebooks.square().sum(2)[:, None] / 2
    return nearness.argmax(2).T.reshape(parts.shape[:3]).to(torch.uint8)


def decode(codes: Tensor, codebooks: Tensor, shape: tuple[int, ...]) -> Tensor:
    vectors = codebooks[torch.arange(len(codebooks), device=codes.device), codes.long()].flatten(2)
    return vectors[..., : shape[0]].mT.reshape(len(codes), *shape)


def cluster_terms(features: Tensor, codebooks: Tensor) -> Tensor:
    """Each record's part in [books, entries, values + 2]: an entry's sum, count and sum of squares."""
    parts = subvectors(features, len(codebooks))
    terms = torch.cat([parts, torch.ones_like(parts[..., :1]), parts.square().sum(3, keepdim=True)], dim=3)
    places = encode(features, codebooks).long().transpose(1, 2)[..., None].expand(-1, -1, -1, terms.shape[3])
    totals = terms.new_zeros(len(terms), len(codebooks), ENTRIES, terms.shape[3])
    return totals.scatter_add_(2, places, terms.transpose(1, 2)).flatten(1)


def refitted(codebooks: Tensor, totals: Tensor) -> Tensor:
    """A step of k-means. An entry without members is drawn anew inside a cluster with much error."""
    sums, counts, squares = totals[..., :-2], totals[..., -2:-1], totals[..., -1:]
    if not counts.any():
        return codebooks
    means = sums / counts.clamp(min=1)
    errors = (squares - counts * means.square().sum(2, keepdim=True)).clamp(min=0)
    parents = torch.multinomial((errors + 1e-9 * counts)[..., 0], ENTRIES, replacement=True)[..., None]
    spreads = (errors / counts.clamp(min=1) / means.shape[2]).sqrt().gather(1, parents)
    drawn = means.gather(1, parents.expand_as(means)) + spreads / 2 * torch.randn_like(means)
    return torch.where(counts > 0, means, drawn).float()
