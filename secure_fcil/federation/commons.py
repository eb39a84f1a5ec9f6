"""What the clients of one process have in common, so that many of them cost little more than one."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from secure_fcil.errors import FederationError
from secure_fcil.federation.charter import Charter
from secure_fcil.federation.program import Program
from secure_fcil.methods.interface import State
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal, make_seal


class Commons:
    """`keys` are the federation's, the one in use last.

    A client holds one of the `lanes` while it has an upload in memory. With two, one can train while the
    other sends.
    """

    def __init__(self, program: Program, charter: Charter, keys: Sequence[FederationKey]) -> None:
        if program.config.privacy.encryption != bool(keys):
            raise FederationError("A client needs the federation key if, and only if, encryption is on.")
        self.program, self.charter, self._keys = program, charter, keys
        self.seal = make_seal(keys[-1] if keys else None, charter.run, charter.seats)
        self.lanes = threading.Semaphore(2)
        self._opening = threading.Lock()
        self._opened: dict[int, State] = {}

    def state(self, exchange: int, blocks: Iterable[bytes], key_id: bytes) -> State:
        """The state that an exchange starts from. Each client downloads it, and the first one opens it."""
        with self._opening:
            if exchange not in self._opened:
                self._opened = {exchange: self.program.open_state(exchange, blocks, self.seal_of(key_id))}
            state = self._opened[exchange]
        deque(blocks, maxlen=0)
        return state

    def seal_of(self, key_id: bytes) -> Any:
        """What was sealed before a rotation still opens, but only the newest key ever seals."""
        if key_id in (b"", self.seal.key_id):
            return self.seal
        for key in self._keys:
            if key.id == key_id:
                return EncryptedSeal(key, self.charter.run, self.charter.seats)
        raise FederationError(
            f"The run has used the key {key_id[:16].hex()}, which this client lacks. Run `keygen` at a "
            "client that has it, and give every site the file."
        )
