import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import secure_fcil
from benchmarks.peers.environments import APART, ROOT, environment
from secure_fcil.errors import ConfigError
from secure_fcil.federation.cluster import call_on_node
from tests.support import blobs

DIGITS = {"data": {"train": "digits"}, "tasks": {"count": 2}}


@pytest.mark.slow
def test_runs_and_sweeps_on_two_nodes_with_killed_tasks_and_lost_ledgers(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"], capture_output=True).returncode:
        pytest.skip("This machine does not let the tests make network namespaces.")
    command = [*APART, sys.executable, "-m", "tests.federation.ray_cluster", tmp_path]
    variables = environment(Path(sys.executable)) | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as variables["RAY_TMPDIR"]:
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("a cell without its ledgers fails\n")


def test_a_node_that_does_not_share_the_folder_does_no_work(tmp_path):
    calls = []
    assert "does not see" in str(call_on_node(calls.append, tmp_path / "marker", 1))
    assert call_on_node(calls.append, tmp_path, 2) is None
    assert calls == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": blobs()}, "configs only"),
        ({"in_process": True}, "exclude"),
        ({"out": None}, "all nodes share"),
    ],
)
def test_what_cannot_reach_a_node_is_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        secure_fcil.run(DIGITS, ray="auto", **{"out": tmp_path} | options)


def test_an_address_without_a_cluster_is_refused(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "no port"):
            with pytest.raises(ConfigError, match="reaches no Ray cluster"):
                secure_fcil.run(DIGITS, tmp_path, ray=address)
