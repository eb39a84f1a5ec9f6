"""Every command as a function. Heavy libraries are imported only once a function needs them."""

import tempfile
import time
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from secure_fcil.config_file import IN_MEMORY, ConfigSource, Overrides, load_config

if TYPE_CHECKING:
    from torch import nn

    from secure_fcil.federation.plan import Plan
    from secure_fcil.reporting.result import Result
    from secure_fcil.serving.predictions import Predictions

Folder = str | PathLike[str]

DEMO = {
    "data": {"train": "digits"},
    "tasks": {"count": 5},
    "split": {"clients": 3},
    "method": {"name": "analytic", "random_features": 768},
}


def run(
    config: ConfigSource,
    out: Folder | None = None,
    *,
    overrides: Overrides = (),
    in_process: bool = False,
    model: nn.Module | None = None,
    train: object = None,
    test: object = None,
    progress: bool = False,
    ray: str | None = None,
) -> Result:
    """Run a federation on this machine. Given the same `out` again, resume it.

    `config` is a TOML file, a dict of the same shape or a `Config`. `overrides` are "key=value" texts or a
    dict with dotted keys. `model` is a backbone, from inputs to features; it is copied, not changed. `train`
    and `test` are (x, y) pairs or torch data sets. Without `out`, nothing but the result is kept.
    With `ray`, the address of a Ray cluster, the clients run on its nodes.
    """
    started = time.monotonic()
    checked = load_config(config, overrides, train=None if train is None else IN_MEMORY)
    from secure_fcil.early_checks import check_early

    check_early(checked, given_test=test is not None)
    if ray is not None:
        from secure_fcil.federation.cluster import check_portable

        check_portable(out, (model, train, test), in_process=in_process)
    from secure_fcil.federation.engines import engine
    from secure_fcil.progress import display

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        shown = stack.enter_context(display(progress))
        parties = stack.enter_context(engine(in_process, ray, blind=checked.privacy.encryption))
        from secure_fcil.federation.experiment import prepare
        from secure_fcil.federation.launcher import launch

        return launch(prepare(checked, model=model, train=train, test=test), folder, parties, shown, started)


def demo(out: Folder | None = None, *, progress: bool = True) -> Result:
    """Three clients learn scikit-learn's digits in five tasks, encrypted and offline."""
    return run(DEMO, out, progress=progress)


def plan(
    config: ConfigSource,
    *,
    overrides: Overrides = (),
    model: nn.Module | None = None,
    train: object = None,
    test: object = None,
) -> Plan:
    """What `run` would send, what would protect it, and the noise. Nothing is trained or sent."""
    checked = load_config(config, overrides, train=None if train is None else IN_MEMORY)
    from secure_fcil.early_checks import check_early

    if not checked.deployment:
        check_early(checked, given_test=test is not None)
    from secure_fcil.deployment.agreement import designed
    from secure_fcil.federation.experiment import prepare
    from secure_fcil.federation.plan import make_plan

    if checked.deployment and model is None and train is None:
        return make_plan(designed(checked, checked.deployment))
    return make_plan(prepare(checked, model=model, train=train, test=test))


def list_methods() -> list[dict[str, Any]]:
    """Each built-in method's name, summary, protections and default settings."""
    from secure_fcil.methods.registry import describe_methods

    return describe_methods()


def report(*runs: Folder, out: Folder | None = None, show_records: bool = False) -> Path:
    """Write one HTML report on finished runs: by default, report.html in the first one's folder.

    Attacks' pictures of records are in it only if the data is public, or with `show_records`.
    """
    from secure_fcil.reporting.report import write_report

    return write_report(
        [Path(folder) for folder in runs], None if out is None else Path(out), show_records=show_records
    )


def export(
    source: Folder,
    out: Folder,
    *,
    client: str | None = None,
    model: nn.Module | None = None,
    train: object = None,
    test: object = None,
) -> Path:
    """Write the last model of `source`, a finished run or a client's site, to `out`, and return that.

    With `client`, it is that client's personal model. A run that was given `model`, `train` or `test` in
    Python needs them again.
    """
    from secure_fcil.deployment.models import trained_at_site
    from secure_fcil.deployment.site import Site
    from secure_fcil.federation.reopening import Given
    from secure_fcil.federation.trained import trained_in_run
    from secure_fcil.serving.exporting import write_model

    if (site := Site(Path(source).resolve())).exists:
        return write_model(trained_at_site(site, client), Path(out))
    return write_model(trained_in_run(Path(source), client, Given(model, train, test)), Path(out))


def predict(
    model: Folder, inputs: Folder, out: Folder | None = None, *, decimal: str | None = None
) -> Predictions:
    """Label a folder of images, an image, a table or an .npz file with the model that `export` wrote.

    `out` is a CSV file to write. `decimal` is a table's decimal mark, "." or ",", if it leaves that open.
    """
    from secure_fcil.serving.predictions import predict_path

    return predict_path(Path(model), Path(inputs), None if out is None else Path(out), decimal)
