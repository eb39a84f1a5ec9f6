"""A bounded sample of what a client really released, kept for `attack` under a key of the client's own.

A specimen is the tensors of one exchange. It holds no records, only their places in the client's data.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from secure_fcil.errors import PrivacyError
from secure_fcil.federation.client_store import ClientStore
from secure_fcil.federation.program import Program
from secure_fcil.methods.interface import State
from secure_fcil.methods.proxy import GRADIENTS
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.privacy.handle import Witnessed
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.releases import Encodings, Statistic, Training
from secure_fcil.privacy.seal import StateSeal
from secure_fcil.transport.codec import from_blocks, to_blocks

# A large statistic, such as a Gram matrix, is kept only if it has few enough records to be solved for them.
FEW_RECORDS = 512
_LARGE_VALUES = 2**18
_NEW_RECORDS = 128


def exchanges_that_read(program: Program, kind: type | object) -> list[int]:
    """The method's exchanges that send, or for encodings also store, what comes of such a release."""
    return [
        index
        for index, exchange in enumerate(program.exchanges)
        if program.steps(index) is program.method
        and (kind is Encodings or not exchange.sends_rows)
        and any(isinstance(release, kind) for release in exchange.reads)  # type: ignore[arg-type]
    ]


def update_exchange(program: Program) -> list[int]:
    """The one round whose update is kept, if any. In the first, a head of zeros may pass no gradient down."""
    trained = exchanges_that_read(program, Training)
    return [i for i in trained if any(u.size > 1 for u in program.exchanges[i].uploads.values())][:2][-1:]


def probe(encoder: nn.Module, program: Program) -> Tensor:
    """The output for a made-up input, which shows whether an encoder has been rebuilt exactly."""
    with program.computing("probe"), torch.no_grad():
        return encoder(made_up_inputs(program.context.input_shape, 1).to(program.context.device)).cpu()


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


class Sample:
    def __init__(self, program: Program, store: ClientStore) -> None:
        self._program, self._store = program, store
        self._limit = program.config.federation.attack_sample_bytes
        self._encodings = exchanges_that_read(program, Encodings)
        self._statistics = exchanges_that_read(program, Statistic)
        self._update = update_exchange(program)

    def specimen(self, index: int) -> State | None:
        blocks = self._store.specimen(index)
        return from_blocks(self._seal().open_state(blocks, index, "specimen")) if blocks else None

    def keep_sums(self, index: int, state: State, local: list[bytes], uploads: State, records: int) -> None:
        """`local` is the client's own state before the exchange."""
        if index in self._update:
            own = prefixed("local", from_blocks(local) if local else {})
            self._keep(index, prefixed("state", state) | prefixed("upload", uploads) | own)
        elif index in self._statistics:
            small = {name: value for name, value in uploads.items() if value.numel() <= _LARGE_VALUES}
            for kept in [uploads] * (records <= FEW_RECORDS) + [small]:
                if self._keep(index, prefixed("state", state) | prefixed("upload", kept)):
                    return

    def keep_encodings(self, index: int, seen: Witnessed, places: Tensor, uploads: State) -> None:
        """Every release of the records that are in the sample, and of some that were never released before.

        `places` are those of the encoded records in the client's data.
        """
        if not self._limit:
            return
        earlier = next(filter(None, map(self.specimen, (i for i in self._encodings[::-1] if i < index))), {})
        tracked, released = (earlier.get(name, places[:0]) for name in ("tracked", "released"))
        values, labels, noise_std = seen.encoded
        # The other half of the bytes is for the encoders.
        rows = self._limit // (2 * values.shape[1:].numel() * values.itemsize)
        quota = min(_NEW_RECORDS, rows // (len(self._encodings) * self._program.encodings_in_a_life))
        tracked = torch.cat([tracked, places[~torch.isin(places, released)][:quota]])
        kept = torch.isin(places, tracked)
        specimen = {
            "values": values[kept],
            "labels": labels[kept],
            "places": places[kept],
            "noise_std": torch.tensor(noise_std, dtype=torch.float64),
            "tracked": tracked,
            "released": torch.cat([released, places]).unique(),
        }
        if GRADIENTS in uploads:
            specimen[GRADIENTS] = uploads[GRADIENTS][kept]
        if isinstance(seen.encoder, nn.Module):
            specimen |= prefixed("encoder", self._own_weights(seen.encoder))
            specimen["probe"] = probe(seen.encoder, self._program)
        self._keep(index, specimen)

    def _own_weights(self, encoder: nn.Module) -> State:
        """Without those of a frozen backbone, which are public and may be large."""
        backbone = self._program.context.backbone
        frozen = backbone.module.state_dict() if backbone.frozen else {}
        return {
            name: value
            for name, value in encoder.state_dict().items()
            if not any(name.endswith(key) and value.cpu().equal(known.cpu()) for key, known in frozen.items())
        }

    def _keep(self, index: int, specimen: State) -> bool:
        room = self._limit - self._store.specimen_bytes(before=index)
        if sum(value.nbytes for value in specimen.values()) < room:
            blocks = self._seal().seal_state(to_blocks(specimen), index, "specimen")
            if sum(map(len, blocks)) <= room:
                self._store.keep_specimen(index, blocks)
                return True
        return False

    def _seal(self) -> StateSeal:
        path = self._store.path.with_suffix(".key")
        if not path.exists():
            if self._store.specimen_bytes(before=len(self._program.exchanges)):
                raise PrivacyError(
                    f"{path} is missing. It opens the client's sample of releases: put it back."
                )
            FederationKey().save(path)
        return StateSeal(FederationKey.load(path), self._store.run)
