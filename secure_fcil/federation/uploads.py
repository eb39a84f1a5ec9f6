"""An upload as the server reads it: measured, bounded and checked before any of it counts."""

from collections.abc import Iterable, Iterator

from secure_fcil.errors import UploadError
from secure_fcil.federation.charter import Charter, Round
from secure_fcil.privacy.rows import CollectedRows, RowsLayout
from secure_fcil.privacy.totals import (
    NONCE_BYTES,
    STATE_VERSION,
    TAG_BYTES,
    EncryptedTotal,
    PlainTotal,
    RunningTotal,
    counted,
)
from secure_fcil.transport.framing import FRAME_BYTES, MAX_STATE_BLOCKS
from secure_fcil.transport.v1.federation_pb2 import Upload


def new_total(charter: Charter, current: Round) -> RunningTotal:
    if isinstance(current.layout, RowsLayout):
        return CollectedRows(current.layout)
    return EncryptedTotal(current.layout, charter.seats) if charter.key_id else PlainTotal(current.layout)


class Measured:
    def __init__(self, charter: Charter, blocks: Iterable[bytes]) -> None:
        self._limit = charter.rules.max_upload_bytes if charter.rules else MAX_STATE_BLOCKS * FRAME_BYTES
        self._blocks, self.size = blocks, 0

    def __iter__(self) -> Iterator[bytes]:
        for block in self._blocks:
            self.size += len(block)
            if self.size > self._limit:
                raise UploadError(f"The upload is larger than the limit of {self._limit:,} bytes.")
            yield block


def whole_state(upload: Upload, blocks: Iterable[bytes]) -> tuple[list[bytes], list[bytes]]:
    """The sealed state and carry. Without the key, only their form can be checked."""
    if min(upload.state_blocks, upload.carry_blocks) < 2:
        raise UploadError("The new state is empty.")
    if upload.state_blocks + upload.carry_blocks > MAX_STATE_BLOCKS:
        raise UploadError(
            f"The new state is larger than the limit of {MAX_STATE_BLOCKS} blocks of up to 1 MiB."
        )
    whole = list(counted(blocks, upload.state_blocks + upload.carry_blocks))
    for head in (whole[0], whole[upload.state_blocks]):
        if len(head) != 1 + NONCE_BYTES + TAG_BYTES or not head.startswith(STATE_VERSION):
            raise UploadError("The new state is not sealed.")
    return whole[: upload.state_blocks], whole[upload.state_blocks :]
