"""The server's open calls. No client may hold many of them, or hold one without sending."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from secure_fcil.errors import UnavailableError

CALLS_PER_CLIENT = 6
STALL_SECONDS = 120.0


@dataclass(eq=False)
class _Call:
    cancel: Callable[[], object]
    upload: bool
    reading_since: float | None = None

    def timed(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            self.reading_since = time.monotonic()
            message = next(messages, None)
            self.reading_since = None
            if message is None:
                return
            yield message


class Calls:
    def __init__(self) -> None:
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._open: dict[str, set[_Call]] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self._end_stalled, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()

    @contextmanager
    def one(
        self, client: str, messages: Iterator[bytes], cancel: Callable[[], object], *, upload: bool
    ) -> Iterator[Iterator[bytes]]:
        call = _Call(cancel, upload)
        with self._lock:
            own = self._open.setdefault(client, set())
            # A client sends one upload at a time, so an earlier one is on a link that was cut.
            for earlier in own:
                if upload and earlier.upload:
                    earlier.cancel()
            if len(own) >= CALLS_PER_CLIENT:
                raise UnavailableError(f"{client!r} has {CALLS_PER_CLIENT} calls open, which is the limit.")
            own.add(call)
        try:
            yield call.timed(messages)
        finally:
            with self._lock:
                own.remove(call)

    def _end_stalled(self) -> None:
        while not self._closed.wait(STALL_SECONDS / 8):
            with self._lock:
                for call in set().union(*self._open.values()):
                    if (since := call.reading_since) and time.monotonic() - since > STALL_SECONDS:
                        call.cancel()
