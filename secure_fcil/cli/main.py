"""The `secure-fcil` command."""

import json
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import secure_fcil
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

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", help="Show no progress.")]


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/demo-TIME.")] = None,
    quiet: Quiet = False,
) -> None:
    """Run a small encrypted federation on built-in data, offline."""
    out = out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    _conclude(secure_fcil.demo(out, progress=not quiet), out)


@app.command()
def run(
    config: ConfigFile,
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/CONFIG.")] = None,
    settings: Settings = None,
    in_process: Annotated[bool, typer.Option("--in-process", help="Use threads, not gRPC.")] = False,
    quiet: Quiet = False,
) -> None:
    """Run a server and clients on this machine. Run it again to resume."""
    out = out or Path("runs", config.stem)
    result = secure_fcil.run(config, out, overrides=settings or (), in_process=in_process, progress=not quiet)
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
) -> None:
    """Write one HTML report on finished runs, side by side."""
    print(secure_fcil.report(*runs, out=out))


def _conclude(result: "Result", out: Path) -> None:
    from secure_fcil.cli.tables import show_result

    show_result(result)
    print(f"Result: {out / 'result.json'}\nReport: {secure_fcil.report(out)}")


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="secure-fcil")
    except SecureFcilError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as ended:
        if ended.code == 128 + signal.SIGINT:
            print("Stopped. A run resumes when it is given the same --out again.", file=sys.stderr)
        raise
