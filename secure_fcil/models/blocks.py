"""Cuts a pretrained vision transformer before its last blocks, so that all before them can be cached."""

import copy

from torch import Tensor, nn

from secure_fcil.models.backbones import Backbone, made_up_inputs
from secure_fcil.models.pretrained import Pretrained

# Their output is the class token after a list of blocks and a `layernorm`.
_ARCHITECTURES = ("dinov2", "vit")
# The names differ between releases of transformers.
_ROLES = {"q_proj": "query", "k_proj": "key", "v_proj": "value"}


class LastBlocks(nn.Module):
    """Maps an image's tokens, as one flat row, to its class token after the final normalisation."""

    def __init__(self, blocks: list[nn.Module], norm: nn.Module, width: int) -> None:
        super().__init__()
        self.blocks, self.norm, self.width = nn.ModuleList(blocks), norm, width
        if isinstance(mlp := getattr(blocks[-1], "mlp", None), nn.Module):
            blocks[-1].mlp = _ClassTokenOnly(mlp)

    def projections(self, roles: tuple[str, ...] = ("query", "value")) -> list[str]:
        """The names of each block's attention layers in these roles."""
        ends = {name: name.rpartition(".")[2] for name, _ in self.named_modules()}
        return [name for name, end in ends.items() if _ROLES.get(end, end) in roles]

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] == 0:
            return x[:, : self.width]  # Attention layers cannot infer their head size from an empty batch.
        tokens = x.unflatten(1, (-1, self.width))
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens[:, 0])


class _ClassTokenOnly(nn.Module):
    """Nothing reads the other tokens after the last block, and their MLP is two thirds of its work."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(tokens[:, :1])


class _AsOneToken(nn.Module):
    """In place of the final normalisation, it makes the class token that `Pretrained` returns hold all."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(1)[:, None]


def _blocks(module: nn.Module) -> nn.ModuleList:
    if isinstance(module, Pretrained) and getattr(module.model.config, "model_type", "") in _ARCHITECTURES:
        return next(part for part in module.modules() if isinstance(part, nn.ModuleList))
    return nn.ModuleList()


def depth(backbone: Backbone) -> int:
    """How many blocks `cut` can take off: none unless the backbone is a DINOv2 or a ViT."""
    return len(_blocks(backbone.module))


def cut(backbone: Backbone, count: int, shape: tuple[int, ...]) -> tuple[Backbone, Backbone]:
    """A frozen backbone for inputs of `shape` as two: all before its last `count` blocks, and the rest."""
    prefix = copy.deepcopy(backbone.module)
    blocks = _blocks(prefix)
    rest = LastBlocks(list(blocks)[-count:], prefix.get_submodule("model.layernorm"), backbone.features)
    del blocks[-count:]
    prefix.set_submodule("model.layernorm", _AsOneToken())
    row = prefix(made_up_inputs(shape, 1)).shape[1]
    return Backbone(prefix, row, True, backbone.name), Backbone(rest.eval(), rest.width, True, backbone.name)
