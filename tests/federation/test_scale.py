"""Many clients in few processes, and mistakes that are refused before torch is imported."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from secure_fcil.data.records import Records
from secure_fcil.federation.program import Program
from secure_fcil.privacy.exact_handle import ExactHandle
from secure_fcil.privacy.handle import TaskData
from secure_fcil.privacy.releases import Sgd
from tests.support import assert_same, blobs, config, final_state, run

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from secure_fcil.cli.main import main; main()"


def test_clients_that_share_processes_learn_what_threads_do_and_open_each_state_once(tmp_path, monkeypatch):
    settings = config("fedavg", split__clients=25, federation__workers=3, federation__clients_per_round=9)
    shared = run(settings, tmp_path / "grpc", in_process=False)
    opened, open_state = [], Program.open_state
    monkeypatch.setattr(Program, "open_state", lambda *given: opened.append(given[4:]) or open_state(*given))
    alone = run(settings, tmp_path / "threads")
    assert_same(final_state(tmp_path / "grpc"), final_state(tmp_path / "threads"))
    assert shared.bytes_up == pytest.approx(alone.bytes_up, rel=0.001)
    # Ten states for the clients, and one after each task for the launcher.
    assert opened.count(()) == 10 + 3


@pytest.mark.parametrize("command", [["run"], ["plan"], ["sweep", "--dfil", "1"]])
@pytest.mark.parametrize(
    ("setting", "message"),
    [("method.latnt=8", "'latent'?"), ("method.name=hrr", "'hr'?"), ("data.test=none.csv", "does not exist")],
)
def test_a_mistake_is_refused_without_torch(tmp_path, command, setting, message):
    (tmp_path / "c.toml").write_text('[data]\ntrain = "digits"\n[tasks]\ncount = 2\n[method]\nname = "hr"')
    arguments = [sys.executable, "-c", WITHOUT_TORCH, *command, "c.toml", "--set", setting]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_steps_are_those_of_torchs_own_sgd(layout, momentum):
    x, y = blobs(per_class=4)
    records, models = Records.of(x.reshape(-1, 3, 2, 2), y), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Conv2d(3, 6, 2), nn.Flatten()).to(memory_format=layout))
    release = Sgd(name="", epochs=3, batch_size=24, learning_rate=0.1, momentum=momentum, weight_decay=0.1)
    handle = ExactHandle(TaskData(records, y >= 0, [], (3, 2, 2), (0,)), [release], torch.device("cpu"))
    loss = nn.CrossEntropyLoss(reduction="none")
    handle.fit(release, models[0], lambda x, y: loss(models[0](x), y), count=24)
    optimizer, (x, y) = (
        torch.optim.SGD(models[1].parameters(), 0.1, momentum, weight_decay=0.1),
        records.read(),
    )
    for _ in range(3):
        loss(models[1](x), y).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
