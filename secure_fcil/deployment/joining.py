"""A deployment's client process. It waits for an absent server, and follows changes to its files."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from secure_fcil.data.own import load_own_data
from secure_fcil.deployment.agreement import Agreement, keep_terms
from secure_fcil.deployment.credentials import client_identity, own_request
from secure_fcil.deployment.key_file import unwrapped
from secure_fcil.deployment.models import Models, own_store
from secure_fcil.deployment.results import OwnResults, Part, TaskResult
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, DataError, FederationError, PrivacyError, UnavailableError
from secure_fcil.federation.client import Client, Member
from secure_fcil.federation.client_store import ClientStore
from secure_fcil.federation.commons import Commons
from secure_fcil.federation.evaluation import evaluate
from secure_fcil.federation.shard import Shard, spent
from secure_fcil.methods.interface import State
from secure_fcil.privacy.ledger import has_charges
from secure_fcil.progress import Display
from secure_fcil.transport.codec import from_blocks
from secure_fcil.transport.grpc_link import GrpcLink
from secure_fcil.transport.v1.federation_pb2 import Upload

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# The stamp does not cover the data, so a client on hold also tries again after this long.
HOLD_SECONDS = 60.0
_BEAT_SECONDS = 10.0
# The server may have left first. With the model stored, the client tries to say goodbye for this long.
_FAREWELL_SECONDS = 60.0
_REPEAT_SECONDS = 600.0
_EVERY_RUN = ""


def take_part(site: Site) -> OwnResults:
    """Files that are wrong at the start are an error. Later the client waits for them to be put right."""
    site.settings()
    own_request(site)
    with site.running("client"):
        started = False
        while True:
            stamp, ready = site.stamp(), False
            try:
                with _session(site, stamp) as session:
                    started = ready = True
                    if session.run():
                        log.info("finished")
                        return session.results
            except (ConfigError, DataError, PrivacyError) as error:
                if ready or not started:
                    raise
                log.warning("on hold", extra={"reason": str(error)})
                retry = time.monotonic() + HOLD_SECONDS
                while site.stamp() == stamp and time.monotonic() < retry:
                    time.sleep(RETRY_SECONDS)


class _Link(GrpcLink):
    """A step may outlast a revocation. What it made must then not leave under the old key."""

    def __init__(self, site: Site, address: str, stamp: object) -> None:
        super().__init__(address, client_identity(site))
        self._site, self._stamp = site, stamp

    @property
    def current(self) -> bool:
        return self._site.stamp() == self._stamp

    def push(self, upload: Upload, blocks: Iterable[bytes]) -> None:
        if not self.current:
            raise UnavailableError("This site's files have changed.")
        super().push(upload, blocks)


@contextmanager
def _session(site: Site, stamp: object) -> Iterator[_Session]:
    deployment = site.settings()[1]
    with (
        closing(_Link(site, deployment.address, stamp)) as link,
        _beating(link, min(_BEAT_SECONDS, deployment.silence / 4)),
        own_store(site, deployment.id) as store,
    ):
        if store.database.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("it is damaged")
        yield _Session(site, link, store, min(_FAREWELL_SECONDS, deployment.silence))


@contextmanager
def _beating(link: GrpcLink, seconds: float) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(seconds):
            # The main loop reports a lost connection. ValueError is that of a channel closed meanwhile.
            with suppress(FederationError, ValueError):
                link.beat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class _Session:
    """The client under one reading of the site's files."""

    def __init__(self, site: Site, link: _Link, store: ClientStore, farewell: float) -> None:
        self._site, self._link, self._store, self._farewell = site, link, store, farewell
        self._name, agreement = own_request(site).name, Agreement.of(site)
        design, charter = agreement.design, agreement.charter
        self._program, self._tasks = design.program, len(charter.ends)
        keys = unwrapped(site, agreement.keys) if agreement.keys else []
        if self._name not in charter.members:
            raise ConfigError(
                f"{self._name!r} is not in deployment.clients, or was revoked. Check the config."
            )
        self._models = Models(site, charter.run)
        keep_terms(site, "client", charter, store.last("upload") + 1, self._models.tasks)
        self._keep_form()

        self._data = data = load_own_data(design.program.config)
        design.check_records(len(data.train))
        counts = {"usable": len(data.train), "held_out": len(data.test), "skipped": data.skipped}
        log.info("records", extra=counts | {"notes": [*data.notes, *design.notes]})
        self.results = OwnResults.of(site, charter.run).model_copy(update=counts)
        self.results.save(site, charter.run)
        train, self._test = (design.inputs(part, "own", Display()) for part in (data.train, data.test))
        member = Member(self._name, Shard(train, data.tasks, data.fingerprints), store.path)
        commons = Commons(design.program, charter, keys)
        self._client = Client(member, commons, store, on_task_end=self._task_ended)

    def _keep_form(self) -> None:
        """A ledger knows a record by its decoded values. In another form it would get a new budget."""
        program, ledger = self._program, ClientStore(self._store.database, _EVERY_RUN, self._store.path, None)
        if program.budget or program.fisher_budget(self._name):
            schema = program.context.schema
            form = [repr((schema.shape, [(c.name, c.categories) for c in schema.columns])).encode()]
            if ledger.blocks("form", 0) not in ([], form) and has_charges(ledger.database):
                raise PrivacyError(
                    f"{ledger.path} holds what the records have spent with another image size or other "
                    "columns, and would not know them again. Undo that change."
                )
            ledger.keep("form", 0, form)
            ledger.commit()

    def run(self) -> bool:
        """True once the federation has finished, and False once the site's files have changed."""
        if self._models.left and self._models.tasks == self._tasks:
            return True
        joined, reason, logged, reached = False, "", 0.0, time.monotonic()
        while self._link.current:
            try:
                if not joined:
                    self._client.join(self._link)
                    log.info("joined", extra={"client": self._name})
                    joined, reason = True, ""
                self._note_digest()
                if self._client.step(self._link):
                    self._models.mark_left(self._name)
                    return True
                reached = time.monotonic()
            except UnavailableError as error:
                joined, now = False, time.monotonic()
                if self._models.tasks == self._tasks and now - reached > self._farewell:
                    return True
                if str(error) != reason or now - logged > _REPEAT_SECONDS:
                    reason, logged = str(error), now
                    log.warning("waiting", extra={"reason": reason, "help": "secure-fcil doctor"})
                time.sleep(RETRY_SECONDS)
        return False

    def _note_digest(self) -> None:
        if (last := self._store.last("upload")) >= 0:
            task = self._program.exchanges[last].task
            if task + 1 not in self.results.digests:
                self.results.digests[task + 1] = self._data.digest(task)
                self.results.save(self._site, self._store.run)

    def _note_parts(self, last: int, counted: Sequence[int]) -> None:
        for task in (task for task in range(last + 1) if task + 1 not in self.results.parts):
            self.results.parts[task + 1] = part = Part(
                records=len(self._data.tasks[task]),
                counted=counted[task] if task < len(counted) else 0,
                exchanges=sum(exchange.task == task for exchange in self._program.exchanges),
            )
            if part.counted < part.exchanges:
                log.warning("passed over", extra={"task": task + 1, **part.model_dump()})

    def _task_ended(self, task: int, state: State, counted: Sequence[int]) -> None:
        program, run = self._program, self._store.run
        self._note_parts(task, counted)
        local = from_blocks(blocks) if (blocks := self._store.personal_after(task)) else {}

        def accuracy(own: tuple[State, int] | None) -> float | None:
            found = evaluate(program, task, state, self._test, own)
            return found.correct.sum() / found.total.sum() if found and found.total.any() else None

        epsilon, dfil = spent(program, self._name, self._store.database)
        self.results.tasks[task + 1] = result = TaskResult(
            test_records=int(np.isin(self._test.labels, program.context.arrived(task)).sum()),
            accuracy=accuracy(None),
            personal_accuracy=accuracy((local, program.clients.index(self._name))),
            epsilon=epsilon,
            dfil=dfil,
        )
        self.results.save(self._site, run)
        self._models.save(task, state, local)
        log.info("task done", extra={"step": task + 1, **result.model_dump(exclude_none=True)})
