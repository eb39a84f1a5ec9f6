"""A deployment's server process. It follows changes to the site's files while it runs."""

import logging
import threading
from functools import partial

from secure_fcil.config import DeploymentConfig
from secure_fcil.deployment.agreement import Agreement, keep_terms
from secure_fcil.deployment.credentials import server_identity
from secure_fcil.deployment.roster import Roster
from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.errors import ConfigError, PrivacyError, SecureFcilError
from secure_fcil.federation.checkpoints import Checkpoints, Snapshot
from secure_fcil.federation.server import Aggregate, Server
from secure_fcil.transport.certificates import Certificate
from secure_fcil.transport.grpc_server import serve

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
# No client can have this name, so the server's own certificate is good for status and health alone.
_OPERATOR = ""


def host(site: Site) -> None:
    deployment, identity = site.settings()[1], server_identity(site)
    with site.running("server"):
        hosting = _Hosting(site, deployment, Certificate.read(identity.certificate))
        with serve(hosting.server, identity, deployment.listening, deployment.max_clients, hosting.identify):
            log.info("listening", extra={"address": deployment.listening})
            hosting.run()
    log.info("finished")


class _Hosting:
    def __init__(self, site: Site, deployment: DeploymentConfig, own: Certificate) -> None:
        self._site, self._run, self._own = site, deployment.id, own
        self._stamp, self._roster = site.stamp(), Roster.of(site)
        agreement = Agreement.of(site)
        checkpoints = Checkpoints(site / state_folder("server", deployment.id), mirrored=True)
        self._check(agreement, checkpoints.latest())
        self.server = Server(agreement.charter, checkpoints, _aggregate(agreement))

    def identify(self, certificate: Certificate) -> str:
        return (
            _OPERATOR
            if certificate.fingerprint == self._own.fingerprint
            else self._roster.identify(certificate)
        )

    def _check(self, agreement: Agreement, snapshot: Snapshot) -> None:
        if agreement.charter.run != self._run:
            raise ConfigError("deployment.id has changed. Restart the server to begin anew.")
        used = {snapshot.state_key, snapshot.total_key} - {""}
        if agreement.keys and (lacking := used - set(agreement.keys.key_ids)):
            raise PrivacyError(
                f"The model is sealed with the key {min(lacking)}, which the key file lacks. Run "
                "`keygen` at a client that still has the earlier file, and use the file that it writes."
            )
        keep_terms(self._site, "server", agreement.charter, snapshot.exchange + bool(snapshot.total))

    def run(self) -> None:
        ended = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[ended], daemon=True)
        watcher.start()
        try:
            self.server.run(lambda done: None)
        finally:
            ended.set()
            watcher.join()

    def _watch(self, ended: threading.Event) -> None:
        try:
            while not ended.wait(WATCH_SECONDS):
                if (stamp := self._site.stamp()) != self._stamp:
                    self._stamp = stamp
                    self._reload()
        except Exception:
            log.exception("The site's files cannot be followed")
            self.server.stop("The server cannot read its files again; see its log.")

    def _reload(self) -> None:
        """Until the files make sense again, nothing moves: they may hold a revocation."""
        self.server.hold("It is reading its changed files.")
        try:
            self._roster = Roster.of(self._site)
            agreement = Agreement.of(self._site)
            self.server.amend(agreement.charter, _aggregate(agreement), partial(self._check, agreement))
        except SecureFcilError as error:
            self.server.hold(str(error))
            log.warning("on hold", extra={"reason": str(error)})
        else:
            charter = agreement.charter
            log.info("files read", extra={"tasks": len(charter.ends), "members": sorted(charter.members)})


def _aggregate(agreement: Agreement) -> Aggregate | None:
    return None if agreement.keys else agreement.design.program.aggregate_in_the_clear
