"""CPU time of one encrypted round beside NVIDIA FLARE's TenSEAL recipe: `python -m benchmarks.encryption`.

A round is everything between the clients' plain updates and each client holding the plain total: encrypt,
serialise, load, add, serialise, decrypt. FLARE's recipe (degree 8192, moduli 60/40/40, scale 2^40, symmetric,
`ckks_vector`) has every client decrypt. Here one client does, and the others get the result under AES-GCM.
The contenders take turns, and each figure is a median.
"""

import argparse
import json
import statistics
import time

import numpy as np
import tenseal

from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import Layout, Sum
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal
from secure_fcil.privacy.totals import EncryptedTotal

FLARE_SLOTS = 4096


class Flare:
    def __init__(self, clients: int, values: int) -> None:
        self._client = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS,
            8192,
            coeff_mod_bit_sizes=[60, 40, 40],
            encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
            n_threads=1,
        )
        self._client.global_scale = 2**40
        self._server = tenseal.context_from(self._client.serialize(save_secret_key=False), n_threads=1)

    def round(self, updates: np.ndarray) -> tuple[np.ndarray, int]:
        """The total as the last client sees it, and the bytes that one client uploads."""
        totals: list[tenseal.CKKSVector] = []
        for update in updates:
            parts = np.split(update, range(FLARE_SLOTS, len(update), FLARE_SLOTS))
            upload = [tenseal.ckks_vector(self._client, part).serialize() for part in parts]
            loaded = [tenseal.ckks_vector_from(self._server, block) for block in upload]
            totals = (
                [total.add_(term) for total, term in zip(totals, loaded, strict=True)] if totals else loaded
            )
        download = [total.serialize() for total in totals]
        for _ in updates:
            seen = np.concatenate(
                [tenseal.ckks_vector_from(self._client, block).decrypt() for block in download]
            )
        return seen, sum(map(len, upload))


class SecureFcil:
    def __init__(self, clients: int, values: int) -> None:
        self._seal = EncryptedSeal(FederationKey(), "benchmark", clients)
        self._layout = Layout({"update": Sum((values,), 256.0)}, ckks.digit_bits(clients))

    def round(self, updates: np.ndarray) -> tuple[np.ndarray, int]:
        seal, layout = self._seal, self._layout
        total = EncryptedTotal(layout, len(updates))
        for update in updates:
            upload = list(seal.seal_sums({"update": update}, layout, 0))
            total.add(total.check(upload))
        plain = layout.decode(seal.open_total(total.finish(), layout, 0, len(updates)), "update")
        download = seal.seal_state([plain.astype(np.float32).tobytes()], 1, "state")
        for _ in updates:
            seen = np.frombuffer(b"".join(seal.open_state(download, 1, "state")), np.float32)
        return seen, sum(map(len, upload))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=500_000)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    updates = np.random.default_rng(0).normal(0, 0.1, (options.clients, options.values)).astype(np.float32)
    contenders = {"flare": Flare, "secure_fcil": SecureFcil}
    parties = {name: make(options.clients, options.values) for name, make in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in parties}
    figures = {}
    for _ in range(options.repeats):
        for name, party in parties.items():
            start = time.process_time()
            total, uploaded = party.round(updates)
            times[name].append(time.process_time() - start)
            figures[name] = {
                "microseconds_per_value": 1e6 * statistics.median(times[name]) / options.values,
                "upload_bytes_per_value": uploaded / options.values,
                "largest_error": float(np.abs(total - updates.sum(0, dtype=np.float64)).max()),
            }
    for name, found in figures.items():
        print(f"{name:<12}" + "".join(f"  {key} {value:.3g}" for key, value in found.items()))
    speedup = statistics.median(times["flare"]) / statistics.median(times["secure_fcil"])
    print(json.dumps({"speedup": speedup, **vars(options), **figures}))


if __name__ == "__main__":
    main()
