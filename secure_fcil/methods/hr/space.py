"""What the autoencoder models, and how it follows from `model.backbone`."""

import copy
import math
from dataclasses import replace

from torch import Tensor, nn

from secure_fcil.methods.class_sums import ClassSums
from secure_fcil.methods.features import UnitFeatures
from secure_fcil.methods.interface import Context, State
from secure_fcil.methods.settings.hr import HrSettings
from secure_fcil.models.autoencoders import Autoencoder
from secure_fcil.models.backbones import Backbone

# About how far a pixel in [0, 1] is from its mean in common data sets.
_PIXEL_STD = 0.28
# A default code has a value for each class, up to the first number, and the second for what varies in one.
_CLASS_VALUES, _STYLE_VALUES = 192, 64


class Space(nn.Module):
    """Turns inputs into examples: pixels as they are, or features whose mean square is at most 1.

    A frozen backbone gives the features. One that trains is the encoder's trunk, and takes examples.
    """

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, backbone = context, context.backbone
        self.pixels = context.schema.kind == "image" and (backbone.name == "identity" or not backbone.frozen)
        if not backbone.frozen:
            backbone = Backbone(nn.Flatten(), math.prod(context.input_shape), True, "identity")
        self._unit = UnitFeatures(replace(context, backbone=backbone)).eval()
        self.width = backbone.features
        self.shape = context.input_shape if self.pixels else (self.width,)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.pixels else self._unit(x)[:, : self.width] * self.width**0.5

    def bounded(self, x: Tensor) -> Tensor:
        """Examples as rows of length at most 1, for the class sums."""
        return self(x).flatten(1) / self.width**0.5

    def class_means(self, state: State) -> Tensor:
        """Each class's mean example, on the device. DP noise is kept within the range of a pixel."""
        means = ClassSums.of(state).means().unflatten(1, self.shape) * self.width**0.5
        return (means.clamp(0, 1) if self.pixels else means).to(self._context.device)

    def present(self, state: State) -> Tensor:
        """Whether any client has records of each class."""
        return ClassSums.of(state).means().any(dim=1).to(self._context.device)

    def default_latent(self) -> int:
        return min(self._context.planned_classes, _CLASS_VALUES) + min(self.width, _STYLE_VALUES)

    def autoencoder(self, settings: HrSettings, weights: State) -> Autoencoder:
        backbone = self._context.backbone
        model = Autoencoder(
            self.shape,
            latent=settings.latent or self.default_latent(),
            hidden=settings.hidden,
            spread=self.width**0.5 * (_PIXEL_STD if self.pixels else 1),
            backbone=None if backbone.frozen else (copy.deepcopy(backbone.module), backbone.features),
            convolutional=self.pixels and backbone.name not in ("identity", "mlp"),
        )
        model.load_state_dict(weights, strict=False)
        return model.to(self._context.device)
