"""The frozen backbone with spectra added to its layers."""

from typing import cast

import torch
from torch import Tensor, nn

from secure_fcil.methods.features import UnitFeatures
from secure_fcil.methods.interface import Context
from secure_fcil.models.adapters import SpectralAdapter, identity_layer, merge_spectrum
from secure_fcil.models.blocks import LastBlocks


class Encoder(nn.Module):
    """Unit features. A spectrum has a row of coefficients for each of `layers`, which have `layer_width`.

    These are the query and value layers of transformer blocks or, without any, one layer over the features.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.features, self._device = UnitFeatures(context), context.device
        self.width = self.layer_width = self.features.width
        self.last: nn.Module = nn.Identity()
        if isinstance(blocks := self.features.backbone, LastBlocks):
            self.layers = [f"features.backbone.{name}" for name in blocks.projections()]
            self.layer_width = blocks.width
        else:
            self.layers, self.last = ["last"], identity_layer(self.width).to(context.device)
        self.eval()

    def _layer(self, name: str) -> nn.Linear:
        return cast(nn.Linear, self.get_submodule(name))

    def merge(self, frequencies: Tensor, spectrum: Tensor) -> None:
        for name, coefficients in zip(self.layers, spectrum, strict=True):
            merge_spectrum(self._layer(name), frequencies, coefficients)

    def attach(self, frequencies: Tensor) -> list[SpectralAdapter]:
        """Add trainable coefficients, all zero, to each layer."""
        # A set of n of the w^2 frequencies catches n / w^2 of a gradient's square. This scale undoes that,
        # so that one learning rate suits every capacity.
        scale = self.layer_width / len(frequencies) ** 0.5
        adapters = []
        for name in self.layers:
            adapter = SpectralAdapter(self._layer(name), frequencies, torch.zeros(len(frequencies)), scale)
            self.set_submodule(name, adapter.to(self._device))
            adapters.append(adapter)
        return adapters

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(self.last(self.features(x)), dim=1)
