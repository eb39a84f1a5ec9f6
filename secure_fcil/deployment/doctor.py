"""`doctor`: each thing that a site needs, checked apart and in order, so that a failure names its own fix."""

import datetime
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

from secure_fcil.config import DeploymentConfig, host_and_port
from secure_fcil.data.own import load_own_data
from secure_fcil.deployment import credentials
from secure_fcil.deployment.agreement import Agreement, check_terms
from secure_fcil.deployment.dialling import address_from, dial
from secure_fcil.deployment.key_file import unwrapped
from secure_fcil.deployment.models import Models
from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.errors import FederationError, SecureFcilError
from secure_fcil.federation.charter import check_protocol
from secure_fcil.federation.checkpoints import Checkpoints
from secure_fcil.reporting.formats import counted
from secure_fcil.transport.certificates import Certificate
from secure_fcil.transport.framing import PROTOCOL

_SECONDS = 5
# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_HOST, _WRONG_IP = 9, 10, 62, 64


@dataclass(frozen=True)
class Finding:
    """`ok` is None for a check that could not be made, because one that it needs failed."""

    check: str
    ok: bool | None
    detail: str


def examine(site: Site) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for check, needs, make in _Doctor(site).checks():
        if failed := [need for need in needs if not findings[need].ok]:
            findings[check] = Finding(check, None, f"Needs: {failed[0]}.")
            continue
        try:
            findings[check] = Finding(check, True, make())
        except SecureFcilError as error:
            findings[check] = Finding(check, False, str(error))
    return list(findings.values())


class _Doctor:
    def __init__(self, site: Site) -> None:
        self._site = site

    def checks(self) -> Iterator[tuple[str, list[str], Callable[[], str]]]:
        yield "config", [], lambda: f"Federation {self._deployment.id}."
        yield "own certificate", ["config"], self._certificate
        yield "method and key", ["own certificate"], self._key
        yield "stored state", ["method and key"], self._stored
        if self._site.is_client:
            yield "data", ["config"], self._data
        yield "DNS", ["config"], self._dns
        yield "port", ["DNS"], self._port
        yield "server certificate", ["port", "own certificate"], self._tls
        yield "version", ["server certificate"], self._version
        if self._site.is_client:
            yield "agreement", ["version", "method and key"], self._admission

    @cached_property
    def _deployment(self) -> DeploymentConfig:
        return self._site.settings()[1]

    @cached_property
    def _agreement(self) -> Agreement:
        return Agreement.of(self._site)

    def _certificate(self) -> str:
        own = Certificate.read(credentials.identity_of(self._site).certificate)
        days = (own.parsed.not_valid_after_utc - datetime.datetime.now(datetime.UTC)).days
        authority = credentials.authority_of(self._site).fingerprint
        return f"{own.name}, {own.fingerprint}, valid for {days} more days. Authority: {authority}."

    def _key(self) -> str:
        method, keys = self._agreement.design.program.config.method.name, self._agreement.keys
        if keys and self._site.is_client:
            unwrapped(self._site, keys)
        return f"{method}. " + (f"Key {keys.key_ids[-1]}." if keys else "Nothing is encrypted beyond TLS.")

    def _stored(self) -> str:
        site, charter = self._site, self._agreement.charter
        if not site.is_client:
            done = Checkpoints(site / state_folder("server", charter.run), mirrored=True).latest().exchange
            check_terms(site, "server", charter, charter.task_of(done - 1) + 1 if done else 0)
            return f"{counted(done, 'exchange')} done."
        # A running client has the ledger locked, so it is not opened.
        if not (ledger := site / credentials.LEDGER).is_file():
            raise FederationError(f"The ledger {ledger} is missing, and the client needs it. Put it back.")
        if (models := Models(site, charter.run)).tasks:
            models.load()
        check_terms(site, "client", charter, models.tasks)
        return f"{counted(models.tasks, 'task')} learned."

    def _data(self) -> str:
        data = load_own_data(self._site.settings()[0])
        lines = [f"{len(data.train):,} records to train on, and {len(data.test):,} to test on."]
        lines += [f"Skipped {count:,}: {reason}." for reason, count in data.skipped.items()]
        return "\n".join([*lines, *data.notes])

    def _dns(self) -> str:
        host, port = host_and_port(address_from(self._site))
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError) as error:
            raise FederationError(
                f"The name {host!r} does not resolve here. Correct deployment.address, or add the name to "
                "this site's DNS or hosts file."
            ) from error
        return f"{host} is {', '.join(sorted({str(entry[4][0]) for entry in found}))}."

    def _connect(self) -> socket.socket:
        address = address_from(self._site)
        try:
            return socket.create_connection(host_and_port(address), _SECONDS)
        except ConnectionRefusedError as error:
            raise FederationError(
                f"Nothing listens on {address}. Start `secure-fcil server`, and check its deployment.listen."
            ) from error
        except OSError as error:
            raise FederationError(
                f"{address} cannot be reached ({error.strerror or error}). Allow outgoing TCP to it in this "
                "site's firewall, and incoming at the server's."
            ) from error

    def _port(self) -> str:
        self._connect().close()
        return f"{address_from(self._site)} accepts connections."

    def _tls(self) -> str:
        host, context = host_and_port(self._deployment.address)[0], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=credentials.authority_of(self._site).pem.decode())
        context.set_alpn_protocols(["h2"])
        try:
            with self._connect() as plain, context.wrap_socket(plain, server_hostname=host):
                return f"It is for {host}, and from this federation's authority."
        except ssl.SSLCertVerificationError as error:
            raise FederationError(_tls_fault(error.verify_code, host)) from error
        except OSError as error:
            raise FederationError(
                f"What answers on {address_from(self._site)} does not speak TLS. Check the port, and let any "
                "proxy in between pass TCP through."
            ) from error

    def _version(self) -> str:
        with closing(dial(self._site)) as link:
            progress = link.status()
        check_protocol(client=PROTOCOL, server=progress.protocol)
        return f"The server has secure-fcil {progress.version}, and this site {version('secure-fcil')}."

    def _admission(self) -> str:
        name, charter = credentials.own_request(self._site).name, self._agreement.charter
        charter.check_member(name)
        request = charter.join_request(name)
        request.dry_run = True
        with closing(dial(self._site)) as link:
            link.join(request)
        return "The server has the same settings and key."


def _tls_fault(code: int, host: str) -> str:
    if code in (_WRONG_HOST, _WRONG_IP):
        return (
            f"The server's certificate does not hold the name {host!r}. Use a name that it holds, or run "
            f"`secure-fcil provision --name {host}` at the server and start it again."
        )
    if code in (_EXPIRED, _NOT_YET_VALID):
        return (
            "The server's certificate has expired, or this machine's clock is wrong. Run `secure-fcil "
            "provision` at the server and start it again."
        )
    return (
        "The server's certificate comes from another authority than public/authority.pem. Get the newest "
        "public/, check the address, and exempt it from any firewall that inspects TLS."
    )
