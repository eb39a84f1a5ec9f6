"""The `secure-fcil` command."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import secure_fcil
from secure_fcil.cli import models, sites
from secure_fcil.cli.options import ConfigFile, Json, Settings
from secure_fcil.errors import SecureFcilError

if TYPE_CHECKING:
    from secure_fcil.reporting.result import Result

app = typer.Typer(
    help="Private federated class-incremental learning.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]
ShowRecords = Annotated[
    bool, typer.Option("--show-records", help="Show records even if the data is not public.")
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT or auto.")
]
Target = Annotated[
    str | None,
    typer.Option(
        help="latents, features, prototypes, gradients or membership. Default: the first that the run has."
    ),
]
Victims = Annotated[int | None, typer.Option(help="Records to attack, 500 by default, or canaries, 2,000.")]
Auxiliary = Annotated[int | None, typer.Option(help="The most other records that the attacker knows.")]
Effort = Annotated[float | None, typer.Option(help="A multiple of the usual number of steps.")]
Threshold = Annotated[
    float | None, typer.Option(help="The re-identification rate to stay under. Default: 0.05.")
]


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/demo-TIME.")] = None,
    quiet: Quiet = False,
) -> None:
    """Run a small encrypted federation on built-in data, offline, and attack it."""
    out = out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    result = secure_fcil.demo(out, progress=not quiet)
    attacked = secure_fcil.attack(out, victims=100, effort=0.5, progress=not quiet)
    _conclude(result, out, f"Attack by a key holder, without DP: {attacked.verdict}. {attacked.reason}")


@app.command()
def run(
    config: ConfigFile,
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/CONFIG.")] = None,
    settings: Settings = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use threads, not gRPC.")] = False,
    ray: Ray = None,
    quiet: Quiet = False,
) -> None:
    """Run a server and clients on this machine. Run it again to resume."""
    out = out or Path("runs", config.stem)
    result = secure_fcil.run(
        config, out, overrides=settings or (), in_process=in_process, ray=ray, progress=not quiet
    )
    _conclude(result, out)


@app.command()
def plan(config: ConfigFile, settings: Settings = None, as_json: Json = False) -> None:
    """Show what would leave a client and what protects it."""
    from secure_fcil.cli.tables import show_plan

    planned = secure_fcil.plan(config, overrides=settings or ())
    if as_json:
        print(planned.model_dump_json(indent=2))
    else:
        show_plan(planned)


@app.command()
def methods(as_json: Json = False) -> None:
    """List the methods and the protections that each supports."""
    from secure_fcil.cli.tables import show_methods

    if as_json:
        print(json.dumps(secure_fcil.list_methods(), indent=2))
    else:
        show_methods(secure_fcil.list_methods())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders of finished runs.")],
    out: Annotated[Path | None, typer.Option(help="Default: report.html in the first folder.")] = None,
    show_records: ShowRecords = False,
) -> None:
    """Write one HTML report on finished runs, side by side."""
    print(secure_fcil.report(*runs, out=out, show_records=show_records))


@app.command()
def attack(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder, or a client's site.")],
    target: Target = None,
    client: Annotated[str | None, typer.Option(help="Attack only this client's own releases.")] = None,
    victims: Victims = None,
    auxiliary: Auxiliary = None,
    effort: Effort = None,
    threshold: Threshold = None,
    show_records: ShowRecords = False,
    quiet: Quiet = False,
) -> None:
    """Attack what a finished run really released."""
    from secure_fcil.cli.tables import show_attack

    options: dict[str, Any] = {
        "victims": victims,
        "auxiliary": auxiliary,
        "effort": effort,
        "threshold": threshold,
    }
    show_attack(
        secure_fcil.attack(
            run, target, client=client, show_records=show_records, progress=not quiet, **options
        )
    )
    print(f"Result: {run / 'attack.json'}")
    if (run / "result.json").exists():
        print(f"Report: {secure_fcil.report(run, show_records=show_records)}")


@app.command()
def sweep(
    config: ConfigFile,
    dfil: Annotated[str | None, typer.Option(help="Values between commas, such as off,10,1,0.1.")] = None,
    epsilon: Annotated[str | None, typer.Option(help="Likewise.")] = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Any other key. May be repeated.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="Such as 42,1999. Default: the config's.")] = None,
    out: Annotated[Path | None, typer.Option(help="The sweep's folder. Default: runs/CONFIG-sweep.")] = None,
    settings: Settings = None,
    target: Target = None,
    jobs: Annotated[int | None, typer.Option(help="Cells at a time. Default: one for each core.")] = None,
    ray: Ray = None,
    victims: Victims = None,
    auxiliary: Auxiliary = None,
    effort: Effort = None,
    threshold: Threshold = None,
    show_records: ShowRecords = False,
    quiet: Quiet = False,
) -> None:
    """Train and attack each setting: privacy against accuracy. Run it again to resume."""
    from secure_fcil.cli.tables import show_sweep
    from secure_fcil.config_file import parse_values

    lists = {"dfil": dfil, "epsilon": epsilon, "seeds": seeds}
    options: dict[str, Any] = {name: parse_values(text) for name, text in lists.items() if text is not None}
    options |= {"victims": victims, "auxiliary": auxiliary, "effort": effort, "threshold": threshold}
    varied: dict[str, list[Any]] = {}
    for key, _, values in (text.partition("=") for text in vary or ()):
        varied.setdefault(key.strip(), []).extend(parse_values(values))
    out = out or Path("runs", f"{config.stem}-sweep")
    options |= {
        "target": target,
        "jobs": jobs,
        "ray": ray,
        "show_records": show_records,
        "progress": not quiet,
    }
    show_sweep(secure_fcil.sweep(config, out, vary=varied, overrides=settings or (), **options))
    print(f"Table: {out / 'sweep.csv'}\nReport: {out / 'report.html'}")


app.command()(models.export)
app.command()(models.predict)
app.add_typer(sites.app)


def _conclude(result: Result, out: Path, *lines: str) -> None:
    from secure_fcil.cli.tables import show_result

    show_result(result)
    print(*lines, f"Result: {out / 'result.json'}", f"Report: {secure_fcil.report(out)}", sep="\n")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="secure-fcil")
    except (SecureFcilError, PermissionError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as ended:
        if ended.code == 128 + signal.SIGINT:
            print("Stopped. Give the same command again to resume.", file=sys.stderr)
        raise
