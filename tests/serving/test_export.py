"""Exported models against the runs that they came from."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import secure_fcil
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.federation.reopening import Given
from secure_fcil.federation.trained import trained_in_run
from secure_fcil.serving import exporting
from secure_fcil.serving.graph import Graph
from secure_fcil.serving.tracing import Whole
from tests import support

WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(secure_fcil=None, transformers=None)
import torch
for folder in sys.argv[1:]:
    model = torch.export.load(f"{folder}/model.pt2").module()
    x, scores = torch.load(f"{folder}/expected.pt")
    for count in (1, 2, len(x)):
        torch.testing.assert_close(model(x[:count]), scores[:count], rtol=1e-4, atol=1e-4)
"""
CASES = {
    "analytic": ("analytic", "resnet18", None),
    "fedavg": ("fedavg", "mlp", None),
    "fedprok": ("fedprok", "identity", None),
    "hr": ("hr", "cnn", None),
    "pfedmxf": ("pfedmxf", "hf", "client-2"),
    "tagfed": ("tagfed", "mlp", "client-1"),
}


def pictures(seed):
    x, y = support.blobs(per_class=8, classes=4, width=64, seed=seed)
    return torch.tensor(x / 3).sigmoid().view(-1, 1, 8, 8).numpy(), y


DATA = {"train": pictures(0), "test": pictures(1)}


def finished(out, method="analytic", model=None, **keys):
    """Classes arrive out of order, so that the order of the outputs is put to the test."""
    settings = {"tasks": {"classes": [[3, 1], [0, 2]]}, "split__clients": 2, "privacy__encryption": False}
    return support.run(support.config(method, **settings | keys), out, model=model, **DATA)


def tiny_transformer(folder):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, image_size=16)).save_pretrained(folder)
    return {"model__backbone": f"hf:{folder}", "model__resolution": 12, "method__blocks": 1}


def test_every_method_and_backbone_scores_as_in_its_run_and_loads_without_the_package(tmp_path):
    np.savez(tmp_path / "test.npz", x=DATA["test"][0])
    for name, (method, backbone, client) in CASES.items():
        run, out = tmp_path / f"run-{name}", tmp_path / name
        keys = {"model__backbone": backbone} | ({} if backbone == "identity" else {"model__width": 4})
        if backbone == "hf":
            keys = tiny_transformer(tmp_path / "hub")
        result = finished(run, method, **keys, **({"split__clients": 1} if method == "tagfed" else {}))
        trained = trained_in_run(run, client, Given(**DATA))
        exporting.write_model(trained, out)

        if name != "pfedmxf":
            labels = secure_fcil.predict(out, tmp_path / "test.npz").classes
            assert np.mean(np.array(labels, int) == DATA["test"][1]) == result.last_accuracy, name
        x = torch.tensor(DATA["test"][0])
        scores = Whole(trained)(x)
        torch.testing.assert_close(Graph.load(out / "model.safetensors")(x), scores)
        torch.save((x, scores), out / "expected.pt")
        card = json.loads((out / "model.json").read_text())
        assert (card["classes"], card["client"]) == (["0", "1", "2", "3"], client)

        with zipfile.ZipFile(out / "model.pt2") as archive:
            parts = {part: archive.read(part) for part in archive.namelist()}
        assert not any(content for part, content in parts.items() if "sample_inputs" in part)
        everything = b"".join(parts.values()) + (out / "model.safetensors").read_bytes()
        for secret in (b"secure_fcil/", str(tmp_path).encode(), b'"use_pickle": true'):
            assert secret not in everything
        assert not any(record.tobytes()[:32] in everything for record in DATA["train"][0])

    assert not [name for name in load_file(tmp_path / "hr" / "model.safetensors") if "generator" in name]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *CASES], cwd=tmp_path, check=True)
    with pytest.raises(ConfigError, match=r"no global model.*--client.*'client-1'"):
        secure_fcil.export(tmp_path / "run-tagfed", tmp_path / "none", **DATA)
    assert not (tmp_path / "none").exists()


def test_only_an_earlier_export_is_replaced_and_a_failure_leaves_it_whole(tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "model"
    finished(run)
    out.mkdir()
    (out / "model.safetensors").write_text("mine")
    with pytest.raises(ConfigError, match=r"already holds a model\.safetensors"):
        secure_fcil.export(run, out, **DATA)
    (out / "model.safetensors").rename(out / "notes.txt")
    secure_fcil.export(run, out, **DATA)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert before["notes.txt"] == b"mine"

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch.export, "save", full)
    with pytest.raises(DataError, match="No space left"):
        secure_fcil.export(run, out, **DATA)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before

    for options, message in [
        ({}, r"secure_fcil\.export with the same train="),
        (DATA | {"client": "client-1"}, "one model for all clients"),
        (DATA | {"client": "../client-1"}, "no client of this run"),
    ]:
        with pytest.raises(ConfigError, match=message):
            secure_fcil.export(run, out, **options)


class Unusual(nn.Module):
    def forward(self, x):
        return torch.einsum("nchw->nwh", x).flatten(1)


class FixedBatch(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def test_a_module_of_ones_own_is_exported_or_the_message_says_what_to_change(tmp_path):
    finished(tmp_path / "unusual", model=Unusual())
    secure_fcil.export(tmp_path / "unusual", tmp_path / "model", model=Unusual(), **DATA)
    finished(tmp_path / "fixed", model=FixedBatch())
    with pytest.raises(ConfigError, match=r"x\.shape\[0\], not from len\(x\)"):
        secure_fcil.export(tmp_path / "fixed", tmp_path / "model", model=FixedBatch(), **DATA)
