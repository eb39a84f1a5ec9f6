"""Small made-up federations."""

import json

import numpy as np
import torch

import secure_fcil
from secure_fcil.config_file import load_config
from secure_fcil.federation.experiment import prepare
from secure_fcil.federation.run_directory import RunDirectory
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
# These upload rows, so they run only if privacy.dfil is stated.
STATES_DFIL = {"tagfed"}


def blobs(per_class=40, classes=6, width=12, seed=0):
    """Well-separated classes. The seed changes the records but not the classes' centres."""
    centres = 2 * np.random.default_rng(1234).normal(size=(classes, width))
    y = np.repeat(np.arange(classes), per_class)
    return (centres[y] + np.random.default_rng(seed).normal(size=(len(y), width))).astype(np.float32), y


def config(method="analytic", **sections):
    fields = {"tasks": {"sizes": [3, 1, 2]}, "method": {"name": method, **QUICK.get(method, {})}}
    if method in STATES_DFIL:
        sections = {"privacy": {"dfil": "off"} | sections.pop("privacy", {})} | sections
    return load_config(
        fields, {key.replace("__", "."): value for key, value in sections.items()}, train="memory"
    )


def experiment(settings, train=None, test=None, **options):
    return prepare(settings, train=train or blobs(), test=test or blobs(seed=1), **options)


def run(settings, out=None, train=None, test=None, in_process=True, **options):
    return secure_fcil.run(
        settings, out, train=train or blobs(), test=test or blobs(seed=1), in_process=in_process, **options
    )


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
