"""The commands of docs/deployment.md, as they are written there."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# The guide's namespaces, and all its processes, live and die inside these.
APART = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
PRIVATE = "mount -t tmpfs none /run"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


@pytest.mark.slow
def test_three_clients_in_their_own_namespaces_learn_add_a_task_export_and_predict(tmp_path):
    environment = os.environ | {"PATH": PATH}
    probe = [
        *APART,
        "sh",
        "-c",
        f"{PRIVATE} && ip netns add a && ip link add name one type veth peer name two",
    ]
    if not shutil.which("unshare") or subprocess.run(probe, env=environment, capture_output=True).returncode:
        pytest.skip("This machine does not let the tests make network namespaces.")
    shutil.copytree(ROOT / "examples/deployment", tmp_path / "examples/deployment")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    command = [*APART, "bash", "-ec", "\n".join([PRIVATE, *blocks])]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert re.search(r"east +has not connected", done.stdout)
    assert done.stderr.count('"event": "finished"') == 8

    practice = tmp_path / "runs/practice"
    with (practice / "predictions.csv").open(encoding="utf-8-sig") as file:
        right = [row["class"] for row in csv.DictReader(file) if row["class"] in row["file"]]
    assert len(right) >= 15
    assert {"eight", "nine"} & set(right)
    assert {path.stat().st_mode & 0o777 for path in practice.glob("*/private/*")} == {0o600}
    assert not any(b".png" in path.read_bytes() for path in practice.glob("hub/state/*/*"))
