"""format-1/ is a run that was stopped in its second task. Every later version must be able to finish it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import config, run

LABELS = np.arange(400) % 4
DATA = (4 * np.eye(4)[LABELS] + np.arange(400)[:, None] / 1024).astype(np.float32), LABELS
SETTINGS = config(
    tasks={"count": 2},
    split__clients=1,
    privacy__epsilon=20.0,
    method__random_features=0,
)


def test_a_run_stored_in_format_1_resumes_with_its_model_and_ledger(tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    stored = (tmp_path / "run" / "server" / "task-1.state").read_bytes()
    result = run(SETTINGS, tmp_path / "run", DATA, DATA)
    assert (tmp_path / "run" / "server" / "task-1.state").read_bytes() == stored
    assert result.accuracy_matrix == [[1.0], [1.0, 1.0]]
    # Only the stored first task's records paid for the centring exchange, so this is their epsilon.
    assert result.epsilon == pytest.approx(19.98, abs=0.02)
    assert not result.notes
