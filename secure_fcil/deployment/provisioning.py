"""`provision`: the certificate authority."""

from collections.abc import Sequence
from pathlib import Path

from secure_fcil.config import host_and_port
from secure_fcil.deployment.credentials import (
    AUTHORITY,
    CLIENTS,
    SERVER,
    SERVER_KEY,
    authority_of,
    issued,
    private_key,
    read_request,
)
from secure_fcil.deployment.roster import Roster, add_clients
from secure_fcil.deployment.site import Site, extend
from secure_fcil.errors import ConfigError
from secure_fcil.transport.certificates import (
    Authority,
    Certificate,
    key_pem,
    new_key,
)

_AUTHORITY_KEY = "private/authority.key"


def provision(
    site: Site, paths: Sequence[Path], names: Sequence[str], listen: str | None
) -> list[Certificate]:
    """Sign the requests, renew every other member's certificate and the server's, and return the clients'."""
    requests = [read_request(site, str(path.resolve())) for path in paths]
    if len({request.name for request in requests}) < len({request.fingerprint for request in requests}):
        raise ConfigError("Two requests have the same name. Ask the sites which is right.")
    with site.editing() as document:
        authority, known = _authority(site), issued(site)
        table = document["deployment"]
        extend(table, "names", [name for name in dict.fromkeys(names) if name not in table.get("names", ())])
        table.update({"listen": listen} if listen else {})
    add_clients(site, {request.name: request.fingerprint for request in requests}, {})
    pinned, deployment = Roster.of(site).pinned, site.settings()[1]
    known |= {request.name: request for request in requests}
    signed = [authority.sign(c) for name, c in known.items() if pinned.get(name) == c.fingerprint]
    if not (site / SERVER_KEY).exists():
        site.write(SERVER_KEY, key_pem(new_key()))
    hosts = dict.fromkeys([host_and_port(deployment.address)[0], *deployment.names])
    site.write(SERVER, authority.server(list(hosts), private_key(site, SERVER_KEY)).certificate)
    if signed:
        site.write(CLIENTS, b"".join(certificate.pem for certificate in signed))
    return signed


def _authority(site: Site) -> Authority:
    if (site / AUTHORITY).exists():
        if not (site / _AUTHORITY_KEY).exists():
            raise ConfigError(
                f"{site / _AUTHORITY_KEY} is missing. Run `provision` where it first ran, or restore it."
            )
        return Authority((private_key(site, _AUTHORITY_KEY), authority_of(site)))
    authority = Authority()
    site.write(_AUTHORITY_KEY, key_pem(authority.key))
    site.write(AUTHORITY, authority.certificate.pem)
    return authority
