"""Under encryption, nothing that the server receives or stores holds a plain update, the model or the key."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from secure_fcil.federation import processes
from secure_fcil.federation.server import Server
from secure_fcil.federation.server_job import ServerJob
from secure_fcil.methods.registry import BUILT_IN, method_class
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.keys import FederationKey
from tests.support import config, final_state, run

WINDOW = 16


def pieces(array):
    """Stretches of an array's bytes that are too varied to appear anywhere by chance."""
    data = np.ascontiguousarray(array).tobytes()
    starts = range(0, len(data) - WINDOW, max(WINDOW, len(data) // 4 // WINDOW * WINDOW))
    return [part for start in starts if len(set(part := data[start : start + WINDOW])) >= 7]


def key_material(out):
    key = FederationKey.load(out / "clients" / "federation.key")
    return [key.secret, key.state_key, key.ckks_secret[:32]]


@pytest.mark.parametrize(
    "method", [name for name in BUILT_IN if "encryption" in method_class(name).protections]
)
@pytest.mark.parametrize("encryption", [True, False], ids=["encrypted", "control"])
def test_the_server_sees_no_update_model_or_key(method, encryption, tmp_path, monkeypatch):
    received, updates = [], []
    real_push, real_encode = Server.push, Layout.encode

    def push(self, client, upload, blocks):
        received.extend([upload.SerializeToString(), *(blocks := list(blocks))])
        real_push(self, client, upload, blocks)

    def encode(self, values):
        for piece, digits in zip(self.pieces, real_encode(self, values), strict=True):
            updates.extend(
                [*pieces(digits.astype(piece.dtype)), *pieces(digits), *pieces(values[piece.name])]
            )
        return real_encode(self, values)

    monkeypatch.setattr(Server, "push", push)
    monkeypatch.setattr(Layout, "encode", encode)
    run(config(method, privacy__encryption=encryption), tmp_path)
    seen = b"".join([*received, *(path.read_bytes() for path in (tmp_path / "server").iterdir())])
    model = [part for tensor in final_state(tmp_path).values() for part in pieces(tensor.numpy())]

    assert len(updates) > 10
    assert model
    # With encryption off the same search finds both, so it would find a leak.
    assert any(part in seen for part in updates) != encryption
    assert any(part in seen for part in model) != encryption
    if encryption:
        assert not any(secret in seen for secret in key_material(tmp_path))


def test_the_server_process_is_given_no_key_and_needs_no_torch(tmp_path, monkeypatch):
    jobs, real_start = [], processes.Workers.start

    def start(self, function, arguments):
        jobs.extend(cloudpickle.dumps(job) for job in arguments if isinstance(job, ServerJob))
        real_start(self, function, arguments)

    monkeypatch.setattr(processes.Workers, "start", start)
    run(config("fedavg"), tmp_path, in_process=False)
    (job,) = jobs
    assert not any(secret in job for secret in key_material(tmp_path))
    script = (
        "import sys, cloudpickle; cloudpickle.load(sys.stdin.buffer).make_server();"
        "print([name for name in ('torch', 'secure_fcil.privacy.keys') if name in sys.modules])"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", script], input=job, capture_output=True, check=True
        ).stdout.strip()
        == b"[]"
    )
