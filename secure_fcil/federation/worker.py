"""The main module of a helper process: run one job, or several in a process each, and report on a pipe.

Jobs come from the parent alone, on standard input. When that closes, everything here ends at once, so no
process outlives a parent that was killed.
"""

import gc
import importlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, ProcessPoolExecutor, wait
from typing import Any, BinaryIO

import cloudpickle

from secure_fcil.errors import FederationError, SecureFcilError

_events: BinaryIO


def emit(kind: str, value: Any = None) -> None:
    """Tell the parent. Only a job that runs alone may call this."""
    cloudpickle.dump((kind, value), _events)
    _events.flush()


def results(futures: Sequence[Future[Any]]) -> list[Any]:
    """All of them, or the first error as soon as there is one."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def _call(function: bytes, argument: bytes) -> Any:
    return cloudpickle.loads(function)(cloudpickle.loads(argument))


def _exit_after(wait_for_end: Callable[[], object]) -> None:
    def watch() -> None:
        wait_for_end()
        _exit()

    threading.Thread(target=watch, daemon=True).start()


def _exit() -> None:
    for child in multiprocessing.active_children():
        child.kill()
        child.join()
    sys.stdout.flush()
    os._exit(0)


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        _exit_after(parent.join)


def _run(jobs: BinaryIO, side_by_side: bool) -> list[Any]:
    # Torch is imported once and shared by forking, which is safe while no thread, channel or GPU is in use.
    # Each child gets its own argument after the fork, so it never holds another's.
    function, count = cloudpickle.load(jobs)
    if not side_by_side:
        argument = cloudpickle.load(jobs)
        _exit_after(jobs.read)
        return [_call(function, argument)]
    gc.freeze()
    start = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(count, start, initializer=_follow_parent)
    pool.submit(int).result()
    futures = [pool.submit(_call, function, cloudpickle.load(jobs)) for _ in range(count)]
    _exit_after(jobs.read)
    return results(futures)


def main(mode: str, *preload: str) -> None:
    global _events
    # What the user's code prints must not land among the events.
    _events = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for module in preload:
        importlib.import_module(module)
    try:
        emit("done", _run(os.fdopen(os.dup(0), "rb"), side_by_side=mode == "pool"))
    except SecureFcilError as error:
        emit("failed", error)
    except BrokenExecutor:
        emit("failed", FederationError("A client process was killed, perhaps for lack of memory."))
    except Exception:
        emit("failed", RuntimeError(f"A helper process failed.\n{traceback.format_exc()}"))
    finally:
        _exit()
