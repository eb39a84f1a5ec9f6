"""format-2/ is a deployment whose server was killed with the second task's total stored and not decrypted.

Every later version must be able to finish it. Its keys protect nothing else.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import secure_fcil
from secure_fcil.deployment.results import OwnResults
from secure_fcil.deployment.site import Site
from tests.deployment.sites import HOST, Sites, free_port

LABELS = np.arange(400) % 4
RECORDS = (4 * np.eye(4)[LABELS] + np.arange(400)[:, None] / 1024).astype(np.float32)


def test_sites_stored_in_format_2_finish_with_their_total_keys_and_ledger(tmp_path):
    with Sites(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "sites"), ["ann"]) as sites:
        np.savez(sites / "ann/data.npz", x=RECORDS, y=LABELS)
        address = f"{HOST}:{free_port()}"
        for name in ("hub", "ann"):
            sites.set(name, deployment__address=address, deployment__listen=address)
        secure_fcil.provision([], sites / "hub")  # The certificates have run out by now.
        shutil.copy(sites / "hub/public/clients.pem", sites / "ann/public")
        charges = sites.charges("ann")
        sites.start().finish()
        tasks = OwnResults.of(Site(sites / "ann"), sites.run).tasks
        assert [task.accuracy for task in tasks.values()] == [1.0, 1.0]
        assert tasks[2].epsilon == pytest.approx(19.98, abs=0.02)
        assert sites.charges("ann") == charges
        assert not sites.events("ann", "uploaded")
