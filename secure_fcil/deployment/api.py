"""The deployment's commands as functions. `site` is the folder that holds a site's federation.toml."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from secure_fcil.config import Config
from secure_fcil.config_file import Overrides
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError

if TYPE_CHECKING:
    from secure_fcil.deployment.doctor import Finding
    from secure_fcil.deployment.new_tasks import AddedTask
    from secure_fcil.deployment.results import OwnResults

Folder = str | PathLike[str]


def init(
    sample: Folder,
    address: str,
    site: Folder = ".",
    *,
    tasks: int = 1,
    label: str | None = None,
    epsilon: float | str | None = None,
    overrides: Overrides = (),
) -> Config:
    """Draft the site's federation.toml from a sample. It cannot be used until it is confirmed as public."""
    from secure_fcil.deployment.drafting import draft

    given = {"tasks.count": tasks, "data.label": label, "privacy.epsilon": epsilon}
    settings = {key: value for key, value in given.items() if value is not None}
    return draft(Site.at(site), Path(sample), address, settings, overrides)


def request(name: str, site: Folder = ".", *, new_keys: bool = False) -> tuple[Path, str]:
    """Make a client's private keys. Return the file to send to the authority, and the fingerprint."""
    from secure_fcil.deployment.enrolment import make_request

    path, made = make_request(Site.at(site), name, new_keys=new_keys)
    return path, made.fingerprint


def provision(
    requests: Sequence[Folder] = (),
    site: Folder = ".",
    *,
    names: Sequence[str] = (),
    listen: str | None = None,
) -> dict[str, str]:
    """Sign requests and renew all certificates. Return each client's fingerprint."""
    from secure_fcil.deployment import provisioning

    signed = provisioning.provision(Site.at(site), list(map(Path, requests)), names, listen)
    return {certificate.name: certificate.fingerprint for certificate in signed}


def add_client(fingerprints: Mapping[str, str], site: Folder = ".") -> None:
    """Pin clients by the fingerprints that they gave you themselves."""
    from secure_fcil.deployment.credentials import issued
    from secure_fcil.deployment.roster import add_clients

    add_clients(place := Site.at(site), fingerprints, issued(place))


def revoke(name: str, site: Folder = ".") -> None:
    """Unpin a client. Under encryption this site then waits for a new key from `keygen`."""
    from secure_fcil.deployment.credentials import own_request
    from secure_fcil.deployment.roster import client_name, revoke_client

    if (place := Site.at(site)).is_client and own_request(place).name == client_name(name):
        raise ConfigError(
            f"This is the site of {name!r}. To leave, stop its client. To replace its keys, run "
            "`secure-fcil request --new-keys`. Either way, the other sites run `revoke`."
        )
    revoke_client(place, name)


def keygen(site: Folder = ".") -> Path:
    """At one client: make or rotate the federation's key. Return the file that every site needs."""
    from secure_fcil.deployment.key_file import FILE, make_key_file

    make_key_file(place := Site.at(site))
    return place / FILE


def add_task(
    classes: Sequence[str], site: Folder = ".", *, without_records: bool = False, overrides: Overrides = ()
) -> AddedTask:
    """Give the site a task of new classes. Every site must add the same."""
    from secure_fcil.deployment import new_tasks

    return new_tasks.add_task(Site.at(site, overrides), classes, without_records=without_records)


def server(site: Folder = ".", *, overrides: Overrides = ()) -> None:
    """Serve until every client has the last task's model. After a crash, call it again."""
    (place := Site.at(site, overrides)).settings()
    from secure_fcil.deployment.hosting import host

    host(place)


def client(site: Folder = ".", *, overrides: Overrides = ()) -> OwnResults:
    """Take part until this site has the last task's model. After a crash, call it again."""
    (place := Site.at(site, overrides)).settings()
    from secure_fcil.deployment.joining import take_part

    return take_part(place)


def doctor(site: Folder = ".", *, overrides: Overrides = ()) -> list[Finding]:
    """Check the site's files, its data and its way to the server. Nothing is changed."""
    from secure_fcil.deployment.doctor import examine

    return examine(Site.at(site, overrides))


def status(site: Folder = ".", *, overrides: Overrides = ()) -> dict[str, Any]:
    """Where the federation is, and who is awaited for how long."""
    from google.protobuf.json_format import MessageToDict

    from secure_fcil.deployment.dialling import dial

    with closing(dial(Site.at(site, overrides))) as link:
        return MessageToDict(
            link.status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
