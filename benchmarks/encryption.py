"""CPU time of one encrypted round beside NVIDIA FLARE's: `python -m benchmarks.encryption`.

A round is everything between the clients' plain updates and each client holding the plain total: encrypt,
serialise, load, add, serialise, decrypt. FLARE has every client decrypt. Here one client does, and the others
get the result under AES-GCM. The contenders take turns, and each figure is a median.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.environments import FLARE, peer_python
from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import Layout, Sum
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal
from secure_fcil.privacy.totals import EncryptedTotal


def flare(path: Path) -> dict[str, float]:
    command = [peer_python(FLARE), "-m", "benchmarks.peers.flare", path]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def ours(path: Path) -> dict[str, float]:
    updates = np.load(path)
    clients, values = updates.shape
    seal = EncryptedSeal(FederationKey(), "benchmark", clients)
    layout = Layout({"update": Sum((values,), 256.0)}, ckks.digit_bits(clients))
    start = time.process_time()
    total = EncryptedTotal(layout, clients)
    for update in updates:
        upload = list(seal.seal_sums({"update": update}, layout, 0))
        total.add(total.check(upload))
    plain = layout.decode(seal.open_total(total.finish(), layout, 0, clients), "update")
    download = seal.seal_state([plain.astype(np.float32).tobytes()], 1, "state")
    for _ in updates:
        seen = np.frombuffer(b"".join(seal.open_state(download, 1, "state")), np.float32)
    return {
        "seconds": time.process_time() - start,
        "uploaded": sum(map(len, upload)),
        "error": float(np.abs(seen - updates.sum(0, dtype=np.float64)).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=500_000)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    updates = np.random.default_rng(0).normal(0, 0.1, (options.clients, options.values)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "updates.npy"), updates)
        turns = [(flare(path), ours(path)) for _ in range(options.repeats)]
    figures = {
        name: {
            "microseconds_per_value": 1e6 * statistics.median(r["seconds"] for r in rounds) / options.values,
            "upload_bytes_per_value": rounds[0]["uploaded"] / options.values,
            "largest_error": max(r["error"] for r in rounds),
        }
        for name, rounds in zip(("flare", "secure_fcil"), zip(*turns, strict=True), strict=True)
    }
    for name, found in figures.items():
        print(f"{name:<12}" + "".join(f"  {key} {value:.3g}" for key, value in found.items()))
    peer, own = (found["microseconds_per_value"] for found in figures.values())
    print(json.dumps({"speedup": peer / own, **vars(options), **figures}))


if __name__ == "__main__":
    main()
