"""Helper processes, from the parent's side."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import cloudpickle

from secure_fcil.config import MAX_CLIENTS
from secure_fcil.errors import ConfigError, FederationError

_MAIN = "import sys; from secure_fcil.federation.worker import main; main(*sys.argv[1:])"
_EXIT_SECONDS = 5
_ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",
    # Each round allocates the same 1 MiB blocks on other threads. By default glibc keeps a heap for each
    # thread and hands the pages back in between, which costs a fifth of a large round's time and memory.
    "GLIBC_TUNABLES": "glibc.malloc.arena_max=1:glibc.malloc.hugetlb=1:"
    f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}",
}


class Event(NamedTuple):
    """`kind` is "done", "failed", or whatever the job emits."""

    source: str
    kind: str
    value: Any


Events = queue.SimpleQueue[Event]


def reporting(name: str, events: Events, job: Callable[[], Any]) -> threading.Thread:
    """Run `job` on a thread, and put its result or its error among the events."""

    def run() -> None:
        try:
            events.put(Event(name, "done", job()))
        except BaseException as error:
            events.put(Event(name, "failed", error))

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class Workers:
    """A process that is already importing while its job is being prepared."""

    def __init__(self, jobs: IO[bytes]) -> None:
        self._jobs = jobs

    def start(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> None:
        """Call `function` on each argument. The results come as one event."""
        # If the process has gone, its events say so.
        with suppress(BrokenPipeError):
            cloudpickle.dump((_pickled(function), len(arguments)), self._jobs)
            for argument in arguments:
                cloudpickle.dump(_pickled(argument), self._jobs)
            self._jobs.flush()


def own_modules() -> dict[str, str]:
    """The environment in which another process imports what this one does."""
    return {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def allow_open_files(count: int = 8 * MAX_CLIENTS) -> None:
    """A client keeps a few files open, and many systems start at 1,024. Children inherit the new limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


def _pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"The model or the method cannot be handed to another process ({error}). Remove open files, "
            "locks and the like from it, or run with --in-process."
        ) from error


@contextmanager
def workers(name: str, events: Events, *, pool: bool, preload: Sequence[str] = ()) -> Iterator[Workers]:
    """With `pool`, each argument gets a process. When the block ends, all of them have ended."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, "pool" if pool else "single", *preload],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**_ENVIRONMENT, **os.environ, **own_modules()},
        # Ctrl-C reaches the parent alone, which ends the others in order.
        start_new_session=True,
    )
    jobs: Any = process.stdin
    reader = threading.Thread(target=_relay, args=(name, process.stdout, events), daemon=True)
    reader.start()
    try:
        yield Workers(jobs)
    finally:
        process.kill()
        with suppress(BrokenPipeError):
            jobs.close()
        process.wait()
        # The pipe closes once the last child has followed its parent.
        reader.join(_EXIT_SECONDS)


def _relay(name: str, pipe: IO[bytes], events: Events) -> None:
    with pipe:
        kind = ""
        with suppress(EOFError):
            while True:
                kind, value = cloudpickle.load(pipe)
                events.put(Event(name, kind, value))
        if kind not in ("done", "failed"):
            error = FederationError(f"The {name} process was killed, perhaps for lack of memory.")
            events.put(Event(name, "failed", error))
