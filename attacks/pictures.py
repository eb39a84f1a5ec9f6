"""A grid of originals above their reconstructions."""

import io
from collections.abc import Mapping

import torch
from PIL import Image
from torch import Tensor

_COLUMNS = 12
_CELL = 64


def grid(victims: Tensor, guesses: Mapping[str, Tensor]) -> bytes:
    """A PNG with the originals in its first row, then a row for each attack.

    The first column is the record with the least error. The others are evenly spaced among the victims.
    """
    errors = torch.stack([(guess - victims).square().flatten(1).mean(1) for guess in guesses.values()])
    spaced = torch.linspace(0, len(victims) - 1, _COLUMNS).round().long().tolist()
    columns = list(dict.fromkeys([int(errors.amin(0).argmin()), *spaced]))[:_COLUMNS]
    cells = torch.stack([row[columns] for row in (victims, *guesses.values())]).clamp(0, 1).cpu()
    cells = cells if cells.shape[2] == 3 else cells.mean(2, keepdim=True)
    zoom = max(1, _CELL // max(victims.shape[2:]))
    cells = cells.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4).expand(-1, -1, 3, -1, -1)
    framed = torch.nn.functional.pad(cells, (1, 1, 1, 1), value=1)
    pixels = framed.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    buffer = io.BytesIO()
    Image.fromarray((255 * pixels).round().byte().numpy()).save(buffer, "PNG")
    return buffer.getvalue()
