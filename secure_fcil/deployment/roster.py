"""The fingerprints that a site has pinned. Only a command typed at the site changes them."""

import re
from collections.abc import Mapping

from pydantic import BaseModel

from secure_fcil.data.classes import canonical
from secure_fcil.deployment.site import Site, extend
from secure_fcil.errors import ConfigError, FederationError, suggest
from secure_fcil.reporting.stored import load_stored
from secure_fcil.transport.certificates import Certificate

FORMAT_VERSION = 1

_FILE = "private/members.json"
_MAX_NAME_BYTES = 64


class Roster(BaseModel):
    format_version: int = FORMAT_VERSION
    pinned: dict[str, str] = {}
    revoked: list[str] = []

    @classmethod
    def of(cls, site: Site) -> Roster:
        return load_stored(cls, site / _FILE, FORMAT_VERSION) if (site / _FILE).exists() else cls()

    def save(self, site: Site) -> None:
        site.write(_FILE, self.model_dump_json(indent=2).encode())

    def pin(self, name: str, fingerprint: str) -> None:
        if fingerprint in self.revoked:
            raise ConfigError(
                f"The keys of {name!r} were revoked. It must run `secure-fcil request --new-keys`."
            )
        if self.pinned.get(name, fingerprint) != fingerprint:
            raise ConfigError(
                f"{name!r} is already a member, with other keys ({self.pinned[name]}). "
                "Choose another name or, if those keys are lost, `revoke` it first."
            )
        for other in (
            other for other, known in self.pinned.items() if known == fingerprint and other != name
        ):
            raise ConfigError(f"{fingerprint} is the fingerprint of {other!r}, not of {name!r}. Check it.")
        self.pinned[name] = fingerprint

    def unpin(self, name: str) -> None:
        if name in self.pinned:
            self.revoked.append(self.pinned.pop(name))

    def identify(self, certificate: Certificate) -> str:
        """The authority's signature is not enough: whoever runs it could sign any name."""
        if certificate.fingerprint in self.revoked:
            raise FederationError(f"{certificate.name!r} was revoked.")
        if self.pinned.get(certificate.name) != certificate.fingerprint:
            raise FederationError(
                f"The certificate names {certificate.name!r}, but no member of that name has its keys. "
                "A new client is added with `provision` or `add-client` at the server."
            )
        return certificate.name


def client_name(text: str) -> str:
    name = canonical(text)
    if not (name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES):
        raise ConfigError(
            f"{text!r} cannot name a client. Use 1 to {_MAX_NAME_BYTES} bytes of printable text."
        )
    return name


def _fingerprint(text: str) -> str:
    digits = re.sub(r"[\s:-]", "", text)
    if not re.fullmatch("[0-9a-fA-F]{40}", digits):
        raise ConfigError(
            f"{text!r} is not a fingerprint. Give the ten groups of four that `secure-fcil request` printed."
        )
    return bytes.fromhex(digits).hex("-", 2)


def add_clients(site: Site, fingerprints: Mapping[str, str], issued: Mapping[str, Certificate]) -> None:
    """Pin them and give new ones a place. `issued` are the certificates that they must match, if known."""
    roster = Roster.of(site)
    with site.editing() as document:
        table = document["deployment"]
        for name, fingerprint in ((client_name(n), _fingerprint(f)) for n, f in fingerprints.items()):
            if issued and name not in issued:
                raise ConfigError(
                    f"public/clients.pem has no certificate for {name!r}. Get the newest public/ from "
                    f"whoever ran `provision`. {suggest(name, issued)}"
                )
            if issued and issued[name].fingerprint != fingerprint:
                raise ConfigError(
                    f"The certificate of {name!r} in public/clients.pem does not have the fingerprint "
                    f"{fingerprint}. Ask that site for it again. If it is the same, the certificate is not "
                    "that site's: do not go on."
                )
            roster.pin(name, fingerprint)
            extend(table, "clients", [name] * (name not in table.get("clients", ())))
            if name in table.get("revoked", ()):
                table["revoked"].remove(name)
    roster.save(site)


def revoke_client(site: Site, name: str) -> None:
    roster, name = Roster.of(site), client_name(name)
    with site.editing() as document:
        table = document["deployment"]
        if name not in (clients := list(table.get("clients", ()))):
            raise ConfigError(f"{name!r} is not in deployment.clients. {suggest(name, clients)}")
        extend(table, "revoked", [name] * (name not in table.get("revoked", ())))
        roster.unpin(name)
        roster.save(site)
