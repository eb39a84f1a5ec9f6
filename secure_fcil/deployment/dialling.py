"""A link to the server from any site, the server's own included."""

from secure_fcil.config import host_and_port
from secure_fcil.deployment.credentials import identity_of
from secure_fcil.deployment.site import Site
from secure_fcil.transport.grpc_link import GrpcLink

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


def dial(site: Site) -> GrpcLink:
    deployment, identity = site.settings()[1], identity_of(site)
    if site.is_client:
        return GrpcLink(deployment.address, identity)
    # Behind address translation, a server cannot always reach its own public address.
    host, port = host_and_port(deployment.listening)
    local = f"{_LOOPBACK[host]}:{port}" if host in _LOOPBACK else deployment.listening
    return GrpcLink(local, identity, server_name=host_and_port(deployment.address)[0])
