"""The commands of a deployment. Each works on one site's folder."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import secure_fcil
from secure_fcil.cli.options import Json, Settings
from secure_fcil.errors import ConfigError
from secure_fcil.reporting.formats import counted

app = typer.Typer()

Site = Annotated[Path, typer.Option("--site", metavar="DIR", help="The site's folder.")]
Board = Annotated[Path | None, typer.Option(metavar="DIR", help="Also write TensorBoard scalars there.")]

_HERE = Path()


@app.command()
def init(
    sample: Annotated[Path, typer.Argument(help="Some data: a folder of class folders, a table or an .npz.")],
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients reach the server.")],
    tasks: Annotated[int, typer.Option(help="How many tasks to divide the sample's classes into.")] = 1,
    label: Annotated[str | None, typer.Option(help="A table's class column.")] = None,
    epsilon: Annotated[str | None, typer.Option(help="The DP budget of each record, or off.")] = None,
    settings: Settings = None,
    site: Site = _HERE,
) -> None:
    """Draft a deployment's federation.toml from a sample of the data."""
    given = [f"privacy.epsilon={epsilon}"] * (epsilon is not None) + (settings or [])
    secure_fcil.init(sample, address, site, tasks=tasks, label=label, overrides=given)
    path = site / "federation.toml"
    print(path.read_text(encoding="utf-8"))
    print(f"Wrote {path}. Check that all of [data] may be public, then set confirmed = true in it.")


@app.command()
def request(
    name: Annotated[str, typer.Argument(help="This client's name.")],
    new_keys: Annotated[
        bool, typer.Option("--new-keys", help="Replace the keys, and keep the ledger.")
    ] = False,
    site: Site = _HERE,
) -> None:
    """At a client: make its private keys, and a request for a certificate."""
    path, fingerprint = secure_fcil.request(name, site, new_keys=new_keys)
    print(
        f"Send {path} to whoever runs `provision`, and tell the other sites this yourself:", file=sys.stderr
    )
    print(f"{name}={fingerprint}")


@app.command()
def provision(
    requests: Annotated[list[Path] | None, typer.Argument(help="The clients' .request files.")] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", help="Another DNS or IP name of the server. May be repeated."),
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Default: 0.0.0.0 and the port.")
    ] = None,
    site: Site = _HERE,
) -> None:
    """Run the certificate authority: sign requests, and renew all certificates."""
    for name, fingerprint in secure_fcil.provision(
        requests or (), site, names=names or (), listen=listen
    ).items():
        print(f"Signed {name}={fingerprint}")
    print(f"Give every client {site / 'public'}, and each new one {site / 'federation.toml'} too.")


@app.command()
def add_client(
    clients: Annotated[list[str], typer.Argument(metavar="NAME=FINGERPRINT...")], site: Site = _HERE
) -> None:
    """Pin clients by the fingerprints that they gave you themselves."""
    for text in (text for text in clients if "=" not in text):
        raise ConfigError(f"{text!r} is not NAME=FINGERPRINT, as `secure-fcil request` prints it.")
    secure_fcil.add_client(dict(text.rsplit("=", 1) for text in clients), site)
    print("Pinned. Once every site has done this, one client runs `secure-fcil keygen`.")


@app.command()
def revoke(name: str, site: Site = _HERE) -> None:
    """Shut a client out. Every site does this; the key must then be rotated."""
    secure_fcil.revoke(name, site)
    print("Revoked. Under encryption this site now waits until a client has run `secure-fcil keygen`.")


@app.command()
def keygen(site: Site = _HERE) -> None:
    """At one client: make or rotate the federation's key."""
    print(f"Copy {secure_fcil.keygen(site)} into public/ at every site, the server's too.")


@app.command()
def add_task(
    classes: Annotated[list[str], typer.Argument(metavar="CLASS...")],
    without_records: Annotated[
        bool, typer.Option("--without-records", help="This client has no record of these classes.")
    ] = False,
    settings: Settings = None,
    site: Site = _HERE,
) -> None:
    """Give a running or finished federation new classes. Every site does this."""
    added = secure_fcil.add_task(classes, site, without_records=without_records, overrides=settings or ())
    print(f"Task {added.number} has these classes:")
    for name in added.classes:
        print(f"  {name!r}" + (f": {counted(added.records[name], 'record')}" if added.records else ""))
    print("If this site's server or client has ended, start it again.")


@app.command()
def server(settings: Settings = None, tensorboard: Board = None, site: Site = _HERE) -> None:
    """Run the server until every client has the last model. Run it again to resume."""
    from secure_fcil.cli.logs import start_logging

    start_logging(tensorboard)
    secure_fcil.server(site, overrides=settings or ())


@app.command()
def client(settings: Settings = None, tensorboard: Board = None, site: Site = _HERE) -> None:
    """Run a client until it has the last model. Run it again to resume."""
    from secure_fcil.cli.logs import start_logging
    from secure_fcil.cli.tables import show_own_results

    start_logging(tensorboard)
    show_own_results(secure_fcil.client(site, overrides=settings or ()))


@app.command()
def doctor(settings: Settings = None, site: Site = _HERE) -> None:
    """Check this site's files, its data and its way to the server."""
    findings = secure_fcil.doctor(site, overrides=settings or ())
    for finding in findings:
        word = {True: "ok", False: "FAILED", None: "skipped"}[finding.ok]
        print(f"{word:<8}{finding.check:<20}" + finding.detail.replace("\n", "\n" + " " * 28))
    if not all(finding.ok for finding in findings):
        raise typer.Exit(2)


@app.command()
def status(settings: Settings = None, as_json: Json = False, site: Site = _HERE) -> None:
    """Show the task, the round, and who is awaited for how long."""
    from secure_fcil.cli.tables import show_status

    progress = secure_fcil.status(site, overrides=settings or ())
    if as_json:
        print(json.dumps(progress, indent=2))
    else:
        show_status(progress)
