import json
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import interpolate

from secure_fcil.config import ModelConfig
from secure_fcil.data.records import Records
from secure_fcil.data.schema import Schema
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.models.backbones import build_backbone, made_up_inputs
from secure_fcil.models.features import extract_features

CPU = torch.device("cpu")
SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
MEAN, STD = [0.1, 0.2, 0.3], [0.5, 0.25, 2.0]


def save(folder, kind, **processor):
    """A tiny random model, saved as the public checkpoint of that architecture is."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if kind == "dinov2":
            model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL))
        elif kind == "vit":
            config = transformers.ViTConfig(**SMALL, intermediate_size=8)
            model = transformers.ViTForImageClassification(config)
        else:
            config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
            model = transformers.ResNetForImageClassification(config)
    model.save_pretrained(folder)
    if processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.base_model.eval()


def build(source, channels=3, seed=0, **settings):
    schema = Schema("image", (channels, 8, 8), ("a",))
    return build_backbone(ModelConfig(backbone=f"hf:{source}", **settings), schema, seed=seed)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_features_are_the_models_own(tmp_path, kind, channels):
    model = save(tmp_path, kind, image_mean=MEAN, image_std=STD)
    backbone = build(tmp_path, channels, resolution=12)
    images = made_up_inputs((channels, 8, 8), 2)
    pixels = interpolate(images, 12, mode="bicubic").clamp(0, 1)
    pixels = (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    if kind == "resnet":
        expected = model(pixels).last_hidden_state.mean((2, 3))
    else:
        options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
        expected = model(pixels, **options).last_hidden_state[:, 0]
    assert (backbone.features, backbone.frozen) == (8, True)
    nn.Sequential(backbone.module).train()
    torch.testing.assert_close(backbone.module(images), expected)
    assert backbone.module(images[:0]).shape == (0, 8)


@pytest.mark.parametrize(
    ("processor", "resolution"),
    [
        ({}, 16),
        ({"size": 20}, 20),
        ({"size": {"height": 24, "width": 24}}, 24),
        ({"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}, 28),
        ({"size": {"shortest_edge": 32}, "crop_size": 28, "do_center_crop": False}, 32),
    ],
)
def test_default_resolution(tmp_path, processor, resolution):
    save(tmp_path, "dinov2", **processor)
    assert build(tmp_path).module.resolution == resolution


@pytest.mark.parametrize(
    ("processor", "mean"),
    [({}, [0.485, 0.456, 0.406]), ({"do_normalize": False}, [0] * 3), ({"image_mean": 0.5}, [0.5] * 3)],
)
def test_mean(tmp_path, processor, mean):
    save(tmp_path, "dinov2", **processor)
    assert build(tmp_path).module.mean.flatten().tolist() == pytest.approx(mean)


def test_cache_follows_the_resolution_but_not_the_seed(tmp_path):
    save(tmp_path, "vit")
    records = Records.of(np.arange(192, dtype=np.uint8).reshape(1, 3, 8, 8), np.zeros(1))
    first, other_seed, other_size = (
        extract_features(build(tmp_path, seed=seed, resolution=resolution), records, CPU).source
        for seed, resolution in [(0, 8), (1, 8), (0, 12)]
    )
    assert first == other_seed != other_size


def test_pixels_out_of_range_are_refused(tmp_path):
    save(tmp_path, "dinov2")
    records = Records.of(np.full((1, 3, 8, 8), 255.0), np.zeros(1))
    with pytest.raises(DataError, match=r"takes pixels in \[0, 1\]"):
        extract_features(build(tmp_path), records, CPU)


def test_missing_weights_are_refused(tmp_path):
    save(tmp_path, "dinov2")
    weights = load_file(tmp_path / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ConfigError, match=r"no weights for 1 of its tensors, such as 'layernorm\.weight'"):
        build(tmp_path)


def test_pickled_weights_are_refused(tmp_path):
    torch.save(save(tmp_path, "dinov2").state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"could not be loaded.*model\.safetensors"):
        build(tmp_path)


def test_a_models_own_code_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ConfigError, match="custom code"):
        build(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_resolution_below_the_patch_size(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(**SMALL | {"patch_size": 8})).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="at least its patch size"):
        build(tmp_path, resolution=4)


@pytest.mark.parametrize("source", ["", "./absent", "dinov2-small"])
def test_neither_a_folder_nor_a_name(source):
    with pytest.raises(ConfigError, match="neither a folder nor a model's name"):
        build(source)


def test_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"secure-fcil\[pretrained\]"):
        build(tmp_path)
