"""Small made-up federations."""

import atexit
import json
import shutil
import tempfile
from functools import cache

import numpy as np
import torch

import secure_fcil
from secure_fcil.config import Config
from secure_fcil.config_file import load_config
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.run_directory import RunDirectory
from secure_fcil.methods.registry import BUILT_IN
from secure_fcil.models.seeding import seeded
from secure_fcil.privacy.seal import make_seal
from secure_fcil.transport.codec import from_blocks

# Settings that keep each method's runs short.
QUICK = {
    "analytic": {"random_features": 96},
    "fedavg": {"rounds": 2, "dp_steps": 2},
    "fedprok": {"rounds": 2, "dp_steps": 2},
    "hr": {"rounds": 2, "dp_steps": 2, "hidden": 16},
    "pfedmxf": {"rounds": 2, "dp_steps": 2, "frequency_sets": "shared"},
    "tagfed": {"rounds": 1, "server_epochs": 4},
}
MAIN = list(QUICK)
BASELINES = [name for name in BUILT_IN if name not in QUICK]
TRANSFORMERS = {"l2p", "pilora", "inflora"}
_PROXY = {"perturbation_steps": 2, "inversion_steps": 3, "memory": 60}
_REMIND = {"hidden": 16, "codebook_rounds": 2, "replayed": 8}
_OWN = {
    "packnet": {"hidden": 16, "retraining_rounds": 0},
    "target": {"synthesis_rounds": 3, "warm_up_rounds": 1, "synthesis_steps": 2, "synthesis_batch": 16},
    "fedspace": {"pretraining_steps": 2},
    "fedweit": {"hidden": 16},
    "ictrl": {
        "hidden": 16,
        "latent": 8,
        "components": 1,
        "epochs": 2,
        "learning_rate": 0.01,
        "transcription_weight": 1.0,
    },
    **{"glfc": _PROXY, "lga": _PROXY, "remind": _REMIND, "remind-plus": _REMIND},
    **{name: {"blocks": 1, "epochs": 2, "batch_size": 16} for name in TRANSFORMERS},
}
QUICK |= {name: QUICK["fedavg"] | _OWN.get(name, {}) for name in BASELINES}
# These upload rows, so they run only if privacy.dfil is stated.
STATES_DFIL = {"tagfed", "glfc", "lga"}
# These have sums that the server must read, so they run only if encryption is turned off.
UNENCRYPTED = {"glfc", "lga", "fedweit", "pilora"}


def blobs(per_class=40, classes=6, width=12, seed=0):
    """Well-separated classes. The seed changes the records but not the classes' centres."""
    centres = 2 * np.random.default_rng(1234).normal(size=(classes, width))
    y = np.repeat(np.arange(classes), per_class)
    return (centres[y] + np.random.default_rng(seed).normal(size=(len(y), width))).astype(np.float32), y


def config(method="analytic", **sections):
    fields = {"tasks": {"sizes": [3, 1, 2]}, "method": {"name": method, **QUICK.get(method, {})}}
    stated = {"dfil": "off"} if method in STATES_DFIL else {}
    stated |= {"encryption": False} if method in UNENCRYPTED else {}
    if stated:
        sections = {"privacy": stated | sections.pop("privacy", {})} | sections
    if method in TRANSFORMERS:
        sections = {key: value for key, value in sections.items() if not key.startswith("model")}
        sections["model"] = {"backbone": tiny_transformer(), "resolution": 4}
    return load_config(
        fields, {key.replace("__", "."): value for key, value in sections.items()}, train="memory"
    )


@cache
def tiny_transformer():
    """A random DINOv2 with four patches."""
    import transformers

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
    with seeded(0, torch.device("cpu")), torch.no_grad():
        model = transformers.Dinov2Model(
            transformers.Dinov2Config(**sizes, image_size=4, patch_size=2, initializer_range=0.2)
        )
    model.save_pretrained(folder)
    return f"hf:{folder}"


def data_for(settings, train=None, test=None):
    """The blobs by default. For a transformer, their 12 values fill each 2x2 patch of a colour image."""
    data = {"train": train or blobs(), "test": test or blobs(seed=1)}
    if isinstance(settings, Config) and settings.method.name in TRANSFORMERS and data["train"][0].ndim == 2:
        return {
            name: (1 / (1 + np.exp(-np.tile(x.reshape(-1, 3, 2, 2), (2, 2)) / 2)), y)
            for name, (x, y) in data.items()
        }
    return data


def experiment(settings, train=None, test=None, **options):
    return prepare(settings, **data_for(settings, train, test), **options)


def run(settings, out=None, train=None, test=None, in_process=True, **options):
    return secure_fcil.run(settings, out, **data_for(settings, train, test), in_process=in_process, **options)


def final_state(out):
    """The last state of a finished run, opened with the clients' key."""
    manifest = json.loads((out / "run.json").read_text())
    directory = RunDirectory(out, manifest["run"], manifest["config"]["privacy"]["encryption"])
    seal = make_seal(directory.key(), directory.run, manifest["config"]["split"]["clients"])
    last = directory.checkpoints.latest()
    parts = {"state": last.state, "carry": last.carry}
    opened = [from_blocks(seal.open_state(blocks, last.exchange, part)) for part, blocks in parts.items()]
    return opened[0] | opened[1]


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name], second[name]), name
