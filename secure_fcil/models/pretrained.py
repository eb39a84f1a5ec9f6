"""Frozen image models from the Hugging Face Hub or from a folder."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from secure_fcil.errors import ConfigError

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Pretrained(nn.Module):
    """Maps grey or RGB images in [0, 1], of any size, to one feature vector each."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, resolution: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.model = model
        self.resolution = resolution
        self.smooth = False
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))
        self.class_token = _has_class_token(model)
        # ViT refuses any size but its own unless asked. DINOv2 always interpolates and has no such option.
        option = "interpolate_pos_encoding"
        self.options = {option: True} if option in inspect.signature(model.forward).parameters else {}
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode inside a model that trains: BatchNorm would learn from private data."""
        return super().train(False)

    def extra_repr(self) -> str:
        return f"resolution={self.resolution}"

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] == 0:
            # Attention layers cannot infer their head size from an empty batch.
            return self.forward(x.new_zeros(1, *x.shape[1:]))[:0]
        size = (self.resolution, self.resolution)
        if x.shape[2:] != size:
            shrinks = max(x.shape[2:]) > self.resolution
            # Bicubic overshoots at edges, to values that the model never saw in training.
            x = functional.interpolate(x, size, mode="bicubic", antialias=shrinks)
            x = x if self.smooth else x.clamp(0, 1)
        x = (x.expand(-1, self.mean.shape[1], -1, -1) - self.mean) / self.std
        output = self.model(pixel_values=x, return_dict=True, **self.options)
        return output.last_hidden_state[:, 0] if self.class_token else output.pooler_output.flatten(1)


def make_smooth(module: nn.Module, shape: tuple[int, ...]) -> None:
    """Ready a backbone for dFIL, which allows no clamp and must not be measured through a downscale."""
    for layer in module.modules():
        if isinstance(layer, Pretrained):
            if max(shape[1:]) > layer.resolution:
                raise ConfigError(
                    f"Under privacy.dfil the backbone must not shrink the images, which would remove most of "
                    f"the noise. Set data.image_size = {layer.resolution}."
                )
            layer.smooth = True


def load_pretrained(source: str, resolution: int | None) -> Pretrained:
    """`source` is a folder or "owner/name". Only safetensors weights are read, and no code is fetched."""
    setting = f"model.backbone = {'hf:' + source!r}"
    folder = Path(source).expanduser()
    is_folder = bool(source) and folder.is_dir()
    if not is_folder and (source.startswith((".", "/", "~")) or source.count("/") != 1):
        raise ConfigError(
            f"{setting} is neither a folder nor a model's name. "
            "Give a folder that save_pretrained wrote, or a name such as 'hf:facebook/dinov2-small'."
        )
    location = str(folder) if is_folder else source
    try:
        import transformers
    except ImportError as error:
        raise ConfigError(
            f"{setting} needs the transformers package. Run: pip install 'secure-fcil[pretrained]'"
        ) from error
    try:
        with _quiet(transformers.logging):
            model, loading = transformers.AutoModel.from_pretrained(
                location,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=torch.float32,
                output_loading_info=True,
            )
            if model.main_input_name != "pixel_values":
                raise ValueError(f"{type(model).__name__} does not take images")
            processor: dict[str, Any] = {}
            if not is_folder or any((folder / name).exists() for name in PROCESSOR_FILES):
                # Only the settings: the image processors themselves may need torchvision.
                processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(location)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"{setting} could not be loaded: {reason}. Check the name and the connection. "
            "It must be an image model with safetensors weights and no code of its own."
        ) from error
    if _has_class_token(model) and hasattr(model, "pooler"):
        # Classification checkpoints hold no pooler, so this one may be random.
        model.pooler = None
    if missing := sorted(set(loading["missing_keys"]) & set(model.state_dict())):
        raise ConfigError(
            f"{setting} has no weights for {len(missing)} of its tensors, such as {missing[0]!r}, "
            "which would be random. Use a complete checkpoint."
        )
    mean, std = _statistics(processor, getattr(model.config, "num_channels", 3))
    return Pretrained(model, resolution or _own_resolution(processor, model.config), mean, std)


def _has_class_token(model: nn.Module) -> bool:
    return any(name.endswith("cls_token") for name, _ in model.named_parameters())


def _statistics(processor: dict[str, Any], channels: int) -> tuple[list[float], list[float]]:
    if not processor.get("do_normalize", True):
        return [0.0] * channels, [1.0] * channels
    mean, std = (processor.get(key, default[:channels]) for key, default in IMAGENET.items())
    return np.broadcast_to(mean, channels).tolist(), np.broadcast_to(std, channels).tolist()


def _own_resolution(processor: dict[str, Any], config: object) -> int:
    """The processor comes first: DINOv2's config says 518 pixels, and its processor crops to 224."""
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        return size.get("height") or size.get("shortest_edge") or 224
    return size if isinstance(size, int) else size[0]


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide the loader's bars and its table of unused and missing weights, which are checked above."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
