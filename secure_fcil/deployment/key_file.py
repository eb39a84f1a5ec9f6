"""The federation's keys, wrapped to each member (HPKE, RFC 9180) and signed by the client that made them.

The file is public. A key is wrapped only to, and accepted only from, keys that the site itself has pinned,
so neither the server nor the authority can obtain one or slip in its own.
"""

import json

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from pydantic import BaseModel, Field

from secure_fcil.config import DeploymentConfig
from secure_fcil.deployment import credentials
from secure_fcil.deployment.roster import Roster
from secure_fcil.deployment.site import Site
from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.reporting.stored import load_stored
from secure_fcil.transport.certificates import Certificate

FORMAT_VERSION = 1
FILE = "public/federation-key.json"

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_SIGNATURE = ec.ECDSA(hashes.SHA256())
_PIN = "Ask that site for its fingerprint, and run `secure-fcil add-client`."
_MAKE = f"One client runs `secure-fcil keygen`, and every site, the server too, gets its {FILE}."


class Recipient(BaseModel):
    fingerprint: str
    wrapped: list[str]


class KeyFile(BaseModel):
    """`key_ids` end with the key in use. Earlier ones open what was stored before. Bytes are hex.

    `holders` is the number of members for which each key was made.
    """

    format_version: int = FORMAT_VERSION
    run: str
    key_ids: list[str] = Field(min_length=1)
    holders: list[int]
    recipients: dict[str, Recipient]
    maker: str
    signature: str = ""

    @property
    def signed(self) -> bytes:
        return (
            b"secure-fcil key file\n"
            + json.dumps(self.model_dump(exclude={"signature"}), sort_keys=True).encode()
        )


def _read(site: Site, deployment: DeploymentConfig) -> tuple[KeyFile, Certificate]:
    if not (site / FILE).exists():
        raise PrivacyError(f"{site / FILE} is missing. {_MAKE}")
    file = load_stored(KeyFile, site / FILE, FORMAT_VERSION)
    try:
        maker = Certificate.read(file.maker.encode())
        maker.parsed.public_key().verify(bytes.fromhex(file.signature), file.signed, _SIGNATURE)
    except (InvalidSignature, ValueError, TypeError) as error:
        raise PrivacyError(f"{site / FILE} was changed after it was signed. Get it again.") from error
    if file.run != deployment.id:
        raise PrivacyError(f"{site / FILE} is for another deployment.id. Remove it. {_MAKE}")
    return file, maker


def trusted_key_file(site: Site, deployment: DeploymentConfig) -> KeyFile:
    """The file, if its maker and all who can open it are members whom this site has pinned."""
    file, maker = _read(site, deployment)
    roster = Roster.of(site)
    holders = [(name, recipient.fingerprint) for name, recipient in file.recipients.items()]
    for name, fingerprint in [*holders, (maker.name, maker.fingerprint)]:
        if name in deployment.revoked or fingerprint in roster.revoked:
            raise PrivacyError(f"The federation's key is known to {name!r}, who was revoked. {_MAKE}")
        if roster.pinned.get(name) != fingerprint:
            raise PrivacyError(
                f"The federation's key is known to keys named {name!r} that this site has not pinned. " + _PIN
            )
    return file


def unwrapped(site: Site, file: KeyFile) -> list[FederationKey]:
    name, key = credentials.own_request(site).name, credentials.private_key(site, credentials.WRAPPING_KEY)
    if name not in file.recipients:
        raise PrivacyError(f"{site / FILE} was made before {name!r} was added. {_MAKE}")
    try:
        wrapped = map(bytes.fromhex, file.recipients[name].wrapped)
        keys = [FederationKey(_SUITE.decrypt(part, key, _info(file.run))) for part in wrapped]
        if [found.id.hex() for found in keys] != file.key_ids:
            raise ValueError("other keys than those named")
    except (InvalidTag, ValueError) as error:
        raise PrivacyError(f"{site / FILE} does not open with this client's key. {_MAKE}") from error
    return keys


def make_key_file(site: Site) -> KeyFile:
    """A new key for the present members, who also get the earlier ones."""
    deployment, roster, certificates = site.settings()[1], Roster.of(site), credentials.issued(site)
    identity = credentials.client_identity(site)
    if (own := credentials.own_request(site).name) not in deployment.members:
        raise PrivacyError(f"{own!r} is no member, so it cannot make the key. {_MAKE}")
    for name in deployment.members:
        if name not in certificates or roster.pinned.get(name) != certificates[name].fingerprint:
            raise PrivacyError(
                f"This site has not pinned the keys in public/clients.pem for {name!r}. {_PIN}"
            )
    keys, holders = [FederationKey()], [len(deployment.members)]
    if (site / FILE).exists():
        earlier, maker = _read(site, deployment)
        if maker.fingerprint not in (*roster.pinned.values(), *roster.revoked):
            raise PrivacyError(f"{site / FILE} was made by no member. Put the federation's own file back.")
        keys, holders = [*unwrapped(site, earlier), *keys], [*earlier.holders, *holders]

    def recipient(certificate: Certificate) -> Recipient:
        public = x25519.X25519PublicKey.from_public_bytes(certificate.wrapping_key)
        wrapped = [_SUITE.encrypt(key.secret, public, _info(deployment.id)).hex() for key in keys]
        return Recipient(fingerprint=certificate.fingerprint, wrapped=wrapped)

    file = KeyFile(
        run=deployment.id,
        key_ids=[key.id.hex() for key in keys],
        holders=holders,
        recipients={name: recipient(certificates[name]) for name in deployment.members},
        maker=identity.certificate.decode(),
    )
    file.signature = credentials.private_key(site, credentials.CLIENT_KEY).sign(file.signed, _SIGNATURE).hex()
    site.write(FILE, file.model_dump_json(indent=2).encode())
    return file


def _info(run: str) -> bytes:
    return f"secure-fcil/1/wrap/{run}".encode()
