"""Turns the [model] settings into a module that maps inputs to features."""

import copy
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secure_fcil.config import ModelConfig
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError, suggest
from secure_fcil.imports import load_object
from secure_fcil.models import networks
from secure_fcil.models.pretrained import load_pretrained

NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "mlp": networks.mlp,
    "cnn": networks.cnn,
    "resnet18": networks.resnet18,
}
HUB_PREFIX = "hf:"

# Layers draw their weights from torch's global generator, which the threads of a process share.
_SEEDING = threading.RLock()


@dataclass(frozen=True)
class Backbone:
    """`module` is on the CPU and maps a batch of inputs to [batch, features]."""

    module: nn.Module
    features: int
    frozen: bool
    name: str


def build_backbone(
    config: ModelConfig, schema: Schema, *, seed: int, module: nn.Module | None = None
) -> Backbone:
    """Build `config.backbone`, or copy `module` in its place. Torch's global generator is left as it was."""
    name = config.backbone if module is None else f"{type(module).__name__} (your module)"
    _check_settings(name, config, schema)
    with _SEEDING, torch.random.fork_rng(devices=[]):
        # Imported before seeding: code that runs on the first import only may draw random numbers too.
        build = _builder(config, schema) if module is None else lambda: copy.deepcopy(module)
        torch.default_generator.manual_seed(seed)
        built = _construct(name, build)
        features = _count_features(name, built, schema.shape)
    frozen = config.frozen or not any(parameter.requires_grad for parameter in built.parameters())
    if frozen:
        built.requires_grad_(False)
    built.train(not frozen)
    return Backbone(built, features, frozen, name)


def resolve_device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise ConfigError(f"device = {name!r} is not a device. Use 'cpu', 'cuda' or 'cuda:0'.")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"device = {name!r}, but torch {torch.__version__} finds no CUDA GPU. "
            "Set device = 'cpu', or install a CUDA build of torch and the NVIDIA driver."
        )
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise ConfigError(
            f"device = {name!r}, but the last GPU here is 'cuda:{count - 1}'. Use that one, or 'cuda'."
        )
    return torch.device("cuda", int(index or 0))


def made_up_inputs(shape: tuple[int, ...], count: int) -> Tensor:
    """Fixed values in [0, 1), to try a module without reading a record."""
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))


def _check_settings(name: str, config: ModelConfig, schema: Schema) -> None:
    pretrained = name.startswith(HUB_PREFIX)
    if name == config.backbone and ":" not in name and name not in ("identity", *NETWORKS):
        raise ConfigError(
            f"model.backbone = {name!r} is not a backbone. {suggest(name, ['identity', *NETWORKS])} "
            "A pretrained model is 'hf:owner/name', and your own is 'package.module:function'."
        )
    if config.width is not None and name not in NETWORKS:
        raise ConfigError(
            f"model.width = {config.width} applies to mlp, cnn and resnet18, not to {name}. Remove it."
        )
    if config.resolution is not None and not pretrained:
        raise ConfigError(
            f"model.resolution = {config.resolution} applies to 'hf:' backbones, not to {name}. "
            "Remove it; data.image_size resizes images for any backbone."
        )
    if (pretrained or name in ("cnn", "resnet18")) and schema.kind != "image":
        raise ConfigError(
            f"model.backbone = {name!r} takes images, but the data holds {schema.kind}s. "
            "Use 'mlp' or 'identity'."
        )


def _builder(config: ModelConfig, schema: Schema) -> Callable[[], object]:
    name = config.backbone
    if name == "identity":
        return nn.Flatten
    if name in NETWORKS:
        options = {} if config.width is None else {"width": config.width}
        return lambda: NETWORKS[name](schema.shape, **options)
    if name.startswith(HUB_PREFIX):
        return lambda: load_pretrained(name.removeprefix(HUB_PREFIX), config.resolution)
    build = load_object(name, "model.backbone")
    if isinstance(build, nn.Module) or not callable(build):
        raise ConfigError(
            f"model.backbone = {name!r} names a {type(build).__name__} object. "
            "Name a function or a class that returns a new torch.nn.Module."
        )
    # By name, so that a class such as Net(hidden=64) is not handed a schema for its size.
    return lambda: build(schema=schema) if "schema" in inspect.signature(build).parameters else build()


def _construct(name: str, build: Callable[[], object]) -> nn.Module:
    try:
        built = build()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Building the backbone {name} raised {type(error).__name__}: {error}. A function must take no "
            "arguments or one named `schema`, and a module must support copy.deepcopy."
        ) from error
    if not isinstance(built, nn.Module):
        raise ConfigError(f"The backbone {name} gave a {type(built).__name__}. Give a torch.nn.Module.")
    return built.cpu()


def _count_features(name: str, module: nn.Module, shape: tuple[int, ...]) -> int:
    inputs = made_up_inputs(shape, 3)
    try:
        with torch.no_grad():
            output = module.eval()(inputs)
    except Exception as error:
        fix = (
            "Check that model.resolution is at least its patch size and data.channels suits it."
            if name.startswith(HUB_PREFIX)
            else "Make its first layer take this shape."
        )
        raise ConfigError(
            f"The backbone {name} fails on float32 inputs of shape {list(inputs.shape)}: "
            f"{type(error).__name__}: {str(error).rstrip('.')}. {fix}"
        ) from error
    if not isinstance(output, Tensor):
        found = f"a {type(output).__name__}"
    elif output.ndim != 2 or len(output) != len(inputs) or output.numel() == 0:
        found = f"shape {list(output.shape)}"
    elif output.dtype != torch.float32:
        found = f"{output.dtype} values"
    else:
        return output.shape[1]
    raise ConfigError(
        f"The backbone {name} returns {found} for {len(inputs)} inputs. "
        f"Return one float32 tensor of shape [{len(inputs)}, features], for example with flatten(1)."
    )
