"""Jobs on a Ray cluster that shares a file system with this machine. Ray is imported only when asked for."""

import logging
import math
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from secure_fcil.config import host_and_port
from secure_fcil.errors import ConfigError, FederationError, SecureFcilError
from secure_fcil.federation.processes import Events, own_modules, reporting

RETRIES = 3
_DIAL_SECONDS = 5


def check_portable(out: object, given: Iterable[object], *, in_process: bool = False) -> None:
    if in_process:
        raise ConfigError("--ray and --in-process exclude each other. Give one of them.")
    if any(value is not None for value in given):
        raise ConfigError(
            "Ray carries configs only, so a model or data given in Python cannot reach its nodes. "
            "Name them in model.backbone and data.train."
        )
    if out is None:
        raise ConfigError("A run on Ray needs a folder that all nodes share. Give `out`.")


class Cluster:
    def __init__(self, ray: Any, name: str, events: Events, stack: ExitStack) -> None:
        self._ray, self._name, self._events, self._stack = ray, name, events, stack
        self._tasks: list[Any] = []
        self.own_host: str = ray.util.get_node_ip_address()
        self._resources = ray.cluster_resources()
        self.cpus = int(self._resources.get("CPU", 0))
        self._need("CPU", 1)

    def _need(self, resource: str, amount: float) -> None:
        """Ray would wait for ever for a node that is large enough."""
        if all(node["Resources"].get(resource, 0) < amount for node in self._ray.nodes() if node["Alive"]):
            raise ConfigError(
                f"No node of the Ray cluster has {amount:g} {resource}. "
                "Add one, or change device or federation.threads."
            )

    def start(
        self,
        function: Callable[[Any], None],
        arguments: Sequence[Any],
        folder: Path,
        *,
        cpus: float,
        gpu: bool,
        at_once: int | None = None,
    ) -> None:
        """Call `function` on each argument, on nodes that see `folder`. The end comes as one event."""
        self._need("CPU", cpus)
        self._need("GPU", gpu)
        # Each GPU takes its share of the tasks that the CPUs have room for.
        gpus = 1 / math.ceil(self.cpus / cpus / self._resources["GPU"]) if gpu else 0
        marker = self._stack.enter_context(tempfile.TemporaryDirectory(dir=folder, prefix=".cluster."))
        task = self._ray.remote(call_on_node).options(
            num_cpus=cpus,
            num_gpus=gpus,
            max_retries=RETRIES,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": own_modules() | {"GRPC_VERBOSITY": "NONE"}},
        )
        submit = partial(task.remote, function, Path(marker))
        waiting = list(reversed(arguments))
        thread = reporting(self._name, self._events, partial(self._drive, submit, waiting, at_once))
        self._stack.callback(thread.join)
        self._stack.callback(self._cancel, waiting)

    def _drive(self, submit: Callable[[Any], Any], waiting: list[Any], at_once: int | None) -> None:
        ray = self._ray
        while waiting or self._tasks:
            while waiting and len(self._tasks) != at_once:
                self._tasks.append(submit(waiting.pop()))
            (done,), self._tasks = ray.wait(self._tasks)
            try:
                error = ray.get(done)
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as lost:
                raise FederationError(
                    f"One of the {self._name} Ray tasks was lost {RETRIES + 1} times, or the cluster has "
                    f"gone ({type(lost).__name__}). Check its nodes, then run again to resume."
                ) from lost
            if error is not None:
                raise error

    def _cancel(self, waiting: list[Any]) -> None:
        waiting.clear()
        for task in self._tasks:
            self._ray.cancel(task, force=True)


def call_on_node(function: Callable[[Any], None], marker: Path, argument: Any) -> SecureFcilError | None:
    """A user's mistake is returned, so that it reaches them as it is and is not tried again."""
    try:
        if not marker.exists():
            raise ConfigError(
                f"The node {socket.gethostname()} does not see {marker.parent}. "
                "Choose an --out that is at the same path on all nodes."
            )
        function(argument)
    except SecureFcilError as error:
        return error
    return None


@contextmanager
def cluster(address: str, name: str, events: Events) -> Iterator[Cluster]:
    """When the block ends, its tasks have. A connection that the caller has made is used and left open."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        raise ConfigError("--ray needs Ray. In the clone, run: pip install '.[ray]'") from error
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                if address != "auto":
                    # Ray itself would go on trying for minutes.
                    socket.create_connection(host_and_port(address), _DIAL_SECONDS).close()
                ray.init(address, logging_level=logging.ERROR)
            except ray.exceptions.AuthenticationError as error:
                raise ConfigError(f"The Ray cluster at {address} wants its token. {error}") from error
            except (OSError, ValueError) as error:
                raise ConfigError(
                    f"--ray {address} reaches no Ray cluster ({error}). Run this on one of its nodes, with "
                    "the HOST:PORT that `ray start --head` printed, or with auto."
                ) from error
            stack.callback(ray.shutdown)
        yield Cluster(ray, name, events, stack)
