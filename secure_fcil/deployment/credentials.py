"""A site's keys and certificates: where they lie, and their checks before use."""

import datetime
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from secure_fcil.deployment.roster import client_name
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, FederationError
from secure_fcil.transport.certificates import (
    Certificate,
    Identity,
    key_pem,
)

LEDGER, STORAGE_KEY = "state/client.sqlite", "private/storage.key"
CLIENT_KEY, WRAPPING_KEY, SERVER_KEY = "private/client.key", "private/wrapping.key", "private/server.key"

REQUEST = "private/request.pem"
AUTHORITY, SERVER, CLIENTS = "public/authority.pem", "public/server.pem", "public/clients.pem"
_GET_PUBLIC = "Copy the newest public/ from whoever ran `secure-fcil provision`."
_RENEW = "Run `secure-fcil provision` again to renew it, and copy public/ here."


@contextmanager
def _parsing(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, UnsupportedAlgorithm, FederationError) as error:
        raise ConfigError(f"{path} is not {what}, or is damaged. Get it again.") from error


def private_key(site: Site, name: str) -> Any:
    with _parsing(site / name, "a private key"):
        first = "`secure-fcil request`" if name in (CLIENT_KEY, WRAPPING_KEY) else "`secure-fcil provision`"
        return load_pem_private_key(site.read(name, f"Restore it or, at a new site, run {first}."), None)


def _certificates(site: Site, name: str) -> list[Certificate]:
    with _parsing(site / name, "a file of certificates"):
        return list(map(Certificate, x509.load_pem_x509_certificates(site.read(name, _GET_PUBLIC))))


def issued(site: Site) -> dict[str, Certificate]:
    """The clients' certificates, as the authority published them. Nothing here is trusted until pinned."""
    found = _certificates(site, CLIENTS) if (site / CLIENTS).exists() else []
    return {certificate.name: certificate for certificate in found}


def read_request(site: Site, path: str) -> Certificate:
    with _parsing(site / path, "a request from `secure-fcil request`"):
        request = Certificate(x509.load_pem_x509_csr(site.read(path, "Check the path, or run `request`.")))
        x25519.X25519PublicKey.from_public_bytes(request.wrapping_key)
        curve = getattr(request.parsed.public_key(), "curve", None)
        if not (request.parsed.is_signature_valid and isinstance(curve, ec.SECP256R1)):
            raise ValueError("not signed by its own P-256 key")
        if client_name(request.name) != request.name:
            raise ValueError("not a name")
    return request


def own_request(site: Site) -> Certificate:
    if (site / SERVER_KEY).exists() and not site.is_client:
        raise ConfigError(f"{site.folder} is the server's site. Give this command at a client's.")
    return read_request(site, REQUEST)


def authority_of(site: Site) -> Certificate:
    return _certificates(site, AUTHORITY)[0]


def server_identity(site: Site) -> Identity:
    if site.is_client and not (site / SERVER_KEY).exists():
        raise ConfigError(f"{site.folder} is a client's site. Give this command at the server's.")
    return _identity(site, _certificates(site, SERVER)[0], SERVER_KEY)


def client_identity(site: Site) -> Identity:
    name = own_request(site).name
    if name not in (certificates := issued(site)):
        raise ConfigError(f"{site / CLIENTS} has no certificate for {name!r}. {_GET_PUBLIC}")
    return _identity(site, certificates[name], CLIENT_KEY)


def identity_of(site: Site) -> Identity:
    return client_identity(site) if site.is_client else server_identity(site)


def _identity(site: Site, certificate: Certificate, key_file: str) -> Identity:
    """gRPC reports each of these faults as a closed socket."""
    authority, key, parsed = authority_of(site), private_key(site, key_file), certificate.parsed
    whose = f"The certificate of {certificate.name!r}"
    if parsed.public_key() != key.public_key():
        raise ConfigError(f"{whose} is not for the key in {site / key_file}. {_GET_PUBLIC}")
    if not certificate.issued_by(authority):
        raise ConfigError(f"{whose} comes from another authority than {site / AUTHORITY}. {_GET_PUBLIC}")
    _check_dates(parsed, whose)
    return Identity(authority.pem, certificate.pem, key_pem(key))


def _check_dates(parsed: x509.Certificate, whose: str) -> None:
    now = datetime.datetime.now(datetime.UTC)
    if now > parsed.not_valid_after_utc:
        raise ConfigError(f"{whose} expired on {parsed.not_valid_after_utc:%Y-%m-%d}. {_RENEW}")
    if now < parsed.not_valid_before_utc:
        raise ConfigError(f"{whose} is valid from {parsed.not_valid_before_utc}. Set this machine's clock.")
