"""`request`: a client's keys and ledger, made at its own site."""

from pathlib import Path
from urllib.parse import quote

from cryptography.hazmat.primitives.asymmetric import x25519

from secure_fcil.deployment.credentials import (
    CLIENT_KEY,
    LEDGER,
    REQUEST,
    STORAGE_KEY,
    WRAPPING_KEY,
    own_request,
    private_key,
)
from secure_fcil.deployment.roster import Roster, client_name
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError
from secure_fcil.federation.client_store import create_store
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.transport.certificates import (
    Certificate,
    key_pem,
    new_key,
    signing_request,
)


def make_request(site: Site, name: str, *, new_keys: bool) -> tuple[Path, Certificate]:
    """Make the client's keys and its ledger, unless they exist. The ledger is made here and nowhere else."""
    name, roster, known = client_name(name), Roster.of(site), (site / REQUEST).exists()
    if known and (owner := own_request(site).name) != name:
        raise ConfigError(f"{site.folder} already belongs to {owner!r}. Use another folder for {name!r}.")
    if new_keys:
        roster.unpin(name)
    if new_keys or not known:
        for path, make in ((CLIENT_KEY, new_key), (WRAPPING_KEY, x25519.X25519PrivateKey.generate)):
            if new_keys and (site / path).exists():
                # It may be the last that opens the federation's key.
                site.write(f"{path}.replaced-{len(roster.revoked)}", site.read(path, ""))
            if new_keys or not (site / path).exists():
                site.write(path, key_pem(make()))
        if not (known or roster.pinned or roster.revoked or (site / LEDGER).exists()):
            with site.writing(site / LEDGER):
                (site / "state").mkdir(0o700, exist_ok=True)
                FederationKey().save(site / STORAGE_KEY)
                create_store(site / LEDGER)
        site.write(
            REQUEST,
            signing_request(name, private_key(site, CLIENT_KEY), private_key(site, WRAPPING_KEY)).pem,
        )
    request = own_request(site)
    roster.pin(name, request.fingerprint)
    roster.save(site)
    site.write(file := f"{quote(name, safe='')}.request", request.pem)
    return site / file, request
