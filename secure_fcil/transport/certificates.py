"""A certificate authority, signing requests and P-256 identities for mutual TLS.

A client has a second key pair, X25519, to which the federation's key is wrapped. Its public half is a URI in
the client's request and certificate, and the fingerprint covers both keys.
"""

import datetime
import hashlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, x25519
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from secure_fcil.errors import FederationError

LIFETIME = datetime.timedelta(days=365)
_AUTHORITY_LIFETIME = 20 * LIFETIME
_CLOCK_SKEW = datetime.timedelta(hours=1)
_WRAPPING = "urn:secure-fcil:x25519:"


@dataclass(frozen=True)
class Identity:
    """One party's certificate and key, and the authority that it trusts, all as PEM."""

    authority: bytes
    certificate: bytes
    private_key: bytes = field(repr=False)


@dataclass(frozen=True)
class Certificate:
    """A party's name and public keys, as a certificate or as a request for one."""

    parsed: Any

    @staticmethod
    @lru_cache(maxsize=1024)
    def read(pem: bytes) -> Certificate:
        return Certificate(x509.load_pem_x509_certificate(pem))

    @property
    def pem(self) -> bytes:
        return self.parsed.public_bytes(Encoding.PEM)

    @cached_property
    def name(self) -> str:
        names = self.parsed.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        if len(names) != 1:
            raise FederationError("A certificate must hold exactly one common name.")
        return names[0].value

    @cached_property
    def wrapping_key(self) -> bytes:
        """Empty if there is none."""
        alternatives = (e.value for e in self.parsed.extensions if e.oid == x509.SubjectAlternativeName.oid)
        uris = [
            uri for names in alternatives for uri in names.get_values_for_type(x509.UniformResourceIdentifier)
        ]
        return bytes.fromhex(uris[0].removeprefix(_WRAPPING)) if uris else b""

    @cached_property
    def fingerprint(self) -> str:
        """160 bits, in groups that can be read aloud. A renewed certificate has the same."""
        signing = self.parsed.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return hashlib.sha256(signing + self.wrapping_key).digest()[:20].hex("-", 2)

    def issued_by(self, authority: Certificate) -> bool:
        try:
            self.parsed.verify_directly_issued_by(authority.parsed)
        except InvalidSignature, ValueError:
            return False
        return True


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey | x25519.X25519PrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def signing_request(
    name: str, key: ec.EllipticCurvePrivateKey, wrapping: x25519.X25519PrivateKey
) -> Certificate:
    builder = x509.CertificateSigningRequestBuilder().subject_name(_name(name))
    names = _wrapping_name(wrapping.public_key().public_bytes_raw())
    return Certificate(builder.add_extension(names, critical=False).sign(key, hashes.SHA256()))


class Authority:
    """Issues the certificates of one federation: a new one, or the one that `stored` is."""

    def __init__(self, stored: tuple[ec.EllipticCurvePrivateKey, Certificate] | None = None) -> None:
        self.key = stored[0] if stored else new_key()
        self._name = _name("secure-fcil authority")
        self.certificate = stored[1] if stored else self._self_signed()

    def _self_signed(self) -> Certificate:
        usage = x509.KeyUsage(False, False, False, False, False, True, False, False, False)  # key_cert_sign
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(self._name, self.key.public_key(), _AUTHORITY_LIFETIME, constraints, usage)

    def server(self, hosts: Sequence[str], key: ec.EllipticCurvePrivateKey | None = None) -> Identity:
        """The server is its own client too, for `status` and health checks."""
        key = key or new_key()
        names = x509.SubjectAlternativeName([_host(host) for host in hosts])
        usages = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        issued = self._issue("secure-fcil server", key.public_key(), usages, names)
        return Identity(self.certificate.pem, issued.pem, key_pem(key))

    def client(self, name: str) -> Identity:
        """For a run on one machine, where the launcher makes the clients' keys."""
        key = new_key()
        issued = self.sign(signing_request(name, key, x25519.X25519PrivateKey.generate()))
        return Identity(self.certificate.pem, issued.pem, key_pem(key))

    def sign(self, client: Certificate) -> Certificate:
        """Only the name and the two keys are taken from a request, or from a certificate to renew."""
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        return self._issue(
            client.name, client.parsed.public_key(), usage, _wrapping_name(client.wrapping_key)
        )

    def _issue(
        self, name: str, key: ec.EllipticCurvePublicKey, *extensions: x509.ExtensionType
    ) -> Certificate:
        constraints = x509.BasicConstraints(ca=False, path_length=None)
        return self._sign(_name(name), key, LIFETIME, constraints, *extensions)

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePublicKey,
        lifetime: datetime.timedelta,
        *extensions: x509.ExtensionType,
    ) -> Certificate:
        now = datetime.datetime.now(datetime.UTC)
        builder = (
            x509.CertificateBuilder()
            .issuer_name(self._name)
            .subject_name(subject)
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + lifetime)
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return Certificate(builder.sign(self.key, hashes.SHA256()))


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _wrapping_name(key: bytes) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([x509.UniformResourceIdentifier(_WRAPPING + key.hex())])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
