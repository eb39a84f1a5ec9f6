"""The command as users run it, in real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from secure_fcil.cli.main import app

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "digits.toml")
LONG = ["--set", "method.rounds=15"]


@pytest.fixture
def start(tmp_path):
    """Start the command. Afterwards, none of its descendants may be left."""
    started = []

    def spawn(*arguments):
        command = [sys.executable, "-m", "secure_fcil", *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
        started.append(subprocess.Popen(command, env=os.environ | {"TEST_RUN": str(tmp_path)}, **options))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()
    assert not [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("TEST_RUN") == str(tmp_path)
    ]


def ended(process):
    # The output closes only once every descendant has gone.
    output, _ = process.communicate(timeout=300)
    assert "Traceback" not in output
    return process.returncode, output


def under_way(process, out):
    while not (out / "server" / "task-1.state").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    return psutil.Process(process.pid)


def test_the_demo_learns_the_digits_encrypted(start, tmp_path):
    status, output = ended(start("demo"))
    (out,) = (tmp_path / "runs").iterdir()
    result = json.loads((out / "result.json").read_text())
    assert status == 0
    assert "3 clients in 3 processes, over mutual TLS" in output
    assert result["encrypted"]
    assert result["last_accuracy"] > 0.9
    assert result["epsilon"] is result["dfil_spent"] is None
    assert "data:image/svg" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("stop", "mode"), [(signal.SIGINT, []), (signal.SIGINT, ["--in-process"]), (signal.SIGKILL, [])]
)
def test_a_stopped_run_leaves_no_process_and_resumes(stop, mode, start, tmp_path):
    command = ["run", EXAMPLE, "--out", tmp_path / "run", *LONG, *mode]
    under_way(process := start(*command), tmp_path / "run").send_signal(stop)
    status, output = ended(process)
    assert status == -stop if stop == signal.SIGKILL else (status, "Stopped" in output) == (130, True)
    assert not (tmp_path / "run" / "result.json").exists()
    assert ended(start(*command))[0] == 0
    assert json.loads((tmp_path / "run" / "result.json").read_text())["last_accuracy"] > 0.85


@pytest.mark.parametrize("victim", ["server", "client"])
def test_a_killed_process_ends_the_run_with_a_clear_error(victim, start, tmp_path):
    process = start("run", EXAMPLE, "--out", tmp_path / "run", *LONG)
    server, clients = sorted(under_way(process, tmp_path / "run").children(), key=lambda p: len(p.children()))
    (server if victim == "server" else clients.children()[-1]).kill()
    status, output = ended(process)
    assert status == 2
    assert f"{victim} process was killed" in output


def test_a_busy_port_is_a_clear_error(start):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, output = ended(start("run", EXAMPLE, "--set", f"federation.port={busy.getsockname()[1]}"))
    assert status == 2
    assert "the port is in use" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.toml"], "missing.toml cannot be read"),
        (["run", EXAMPLE, "--set", "data.train=empty.npz"], "empty.npz"),
        (["run", EXAMPLE, "--set", "method.learning_rate=1e6"], "lower method.learning_rate"),
        (["report", "."], "result.json does not exist"),
    ],
)
def test_a_mistake_exits_with_status_2(arguments, message, start, tmp_path):
    (tmp_path / "empty.npz").touch()
    status, output = ended(start(*arguments))
    assert status == 2
    assert message in output


def test_the_example_of_a_users_own_method_and_model_runs(start, tmp_path):
    assert ended(start("run", Path(EXAMPLE).with_name("own-method.toml"), "--out", "run"))[0] == 0
    assert json.loads((tmp_path / "run" / "result.json").read_text())["last_accuracy"] > 0.7


def test_methods_lists_names_and_protections():
    listed = {
        method["name"]: method for method in json.loads(CliRunner().invoke(app, ["methods", "--json"]).output)
    }
    assert listed["analytic"]["protections"] == ["dp", "encryption"]
    assert all(name in CliRunner().invoke(app, ["methods"]).output for name in listed)


def test_plan_shows_the_split_and_the_limits():
    arguments = ["plan", EXAMPLE, "--set", "privacy.epsilon=8"]
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).output)
    assert {release["name"]: release["share"] for release in plan["releases"]} == pytest.approx(
        {"head": 0.59, "class sums": 0.4, "record count": 0.01}
    )
    text = " ".join(CliRunner().invoke(app, arguments).output.split())
    assert all(part in text for part in ["epsilon 8 at delta 1e-05", "59.0%", "together with any one client"])
