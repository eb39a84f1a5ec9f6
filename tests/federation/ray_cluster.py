"""Scenes on a Ray cluster of two nodes. test_cluster.py runs this file in a network of its own."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import secure_fcil
from secure_fcil.errors import ConfigError, PrivacyError
from secure_fcil.methods.fedavg import FedAvg
from secure_fcil.methods.hr import HybridRehearsal
from tests.support import assert_same, blobs, final_state

ADDRESS = "127.0.0.1:6379"


class Witness:
    """Notes its node in the folder that the seed names, and does what a file there asks for, once."""

    def client_step(self, exchange, state, data, local):
        notes = Path(os.environ["NOTES"], str(self.context.seed))
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            (notes / f"node-{sys.modules['ray'].get_runtime_context().get_node_id()}").touch()
        if exchange.task == 1 and data.client == 0 and (notes / "die").exists():
            lost = (notes / "die").read_text()
            (notes / "die").unlink()
            for path in notes.glob(lost) if lost else ():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().client_step(exchange, state, data, local)


class Averaging(Witness, FedAvg):
    pass


class Rehearsal(Witness, HybridRehearsal):
    pass


def scene(folder, seed, method, die=None):
    (notes := folder / str(seed)).mkdir()
    if die is not None:
        (notes / "die").write_text(die)
    method = {"name": f"tests.federation.ray_cluster:{method}", "rounds": 1}
    config = {"data": {"train": str(folder / "data.npz")}, "tasks": {"count": 2}, "method": method}
    return config | {"seed": seed, "split": {"clients": 5}}, notes


def main(folder):
    np.savez(folder / "data.npz", **dict(zip("xy", blobs(100), strict=True)))
    os.environ["NOTES"] = str(folder)
    node = ["ray", "start", "--num-cpus=1", "--object-store-memory=80000000", "--disable-usage-stats"]
    subprocess.run([*node, "--head", "--include-dashboard=false"], check=True)
    subprocess.run([*node, f"--address={ADDRESS}"], check=True)

    config, notes = scene(folder, 1, "Averaging", die="")
    secure_fcil.run(config, notes / "ray", ray=ADDRESS)
    assert len(list(notes.glob("node-*"))) == 2
    assert not (notes / "die").exists()
    assert not list(notes.glob("ray/.identities*"))
    secure_fcil.run(config, notes / "here", in_process=True)
    assert_same(final_state(notes / "ray"), final_state(notes / "here"))
    print("a run survives a killed task")

    config, notes = scene(folder, 2, "Averaging", die="out/clients/client-1.sqlite")
    with pytest.raises(PrivacyError, match=r"client-1\.sqlite cannot be used"):
        secure_fcil.run(config, notes / "out", ray=ADDRESS)
    print("a client without its ledger fails")

    config, notes = scene(folder, 3, "Rehearsal")
    swept = secure_fcil.sweep(config, notes / "out", dfil=["off", 1], ray=ADDRESS, victims=20, effort=0.05)
    assert len(swept.rows) == len(list(notes.glob("node-*"))) == 2
    print("a sweep is spread")

    config, notes = scene(folder, 4, "Rehearsal", die="out/cells/dfil*")
    with pytest.raises(PrivacyError, match="lost its ledgers"):
        secure_fcil.sweep(config, notes / "out", dfil=[1], ray=ADDRESS)
    with pytest.raises(ConfigError, match="No node of the Ray cluster has 4 CPU"):
        secure_fcil.sweep(config, notes / "wide", dfil=[1], ray=ADDRESS, overrides=["federation.threads=4"])
    print("a cell without its ledgers fails")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
