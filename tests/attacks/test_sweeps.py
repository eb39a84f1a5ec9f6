import csv
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import secure_fcil
from attacks.sweeps import files
from attacks.sweeps.cells import grid
from attacks.sweeps.summary import Series
from secure_fcil.config_file import parse_values
from secure_fcil.errors import ConfigError, PrivacyError
from tests.support import blobs, config

DIGITS = Path(__file__).parents[2] / "examples" / "digits.toml"
DATA = {"train": blobs(per_class=200), "test": blobs(seed=1)}


def rows(out):
    with (out / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_sweep_names_the_least_noise_that_resists(tmp_path):
    options = {"dfil": [1e-4, "off", 1e-5, 1000], "seeds": [1, 2], "effort": 0.1, "threshold": 0.1, **DATA}
    (series,) = secure_fcil.sweep(config("hr", split__clients=1), tmp_path, **options).series
    assert [(each.name, each.verdict) for each in series.settings] == [
        ("no noise", "leaks"),
        ("dFIL 1000", "leaks"),
        ("dFIL 0.0001", "resisted"),
        ("dFIL 1e-05", "resisted"),
    ]
    table = rows(tmp_path)
    assert [(row["dfil"], row["epsilon"], row["seed"]) for row in table[1:3]] == [
        ("0.0001", "off", "2"),
        ("off", "off", "1"),
    ]
    assert table[2]["bound_unbiased"] == ""
    assert float(table[0]["bound_unbiased"]) == pytest.approx(1 / float(table[0]["dfil_spent"]))
    cost = 50 * sum(
        sign * float(row["last_accuracy"]) for sign, row in zip((-1, -1, 1, 1), table, strict=False)
    )
    assert "is dFIL 0.0001." in series.conclusion
    assert f"a cost of {cost:z.1f} points" in series.conclusion
    page = (tmp_path / "report.html").read_text()
    assert series.conclusion in page
    assert "Each cell's guarantee is its own" in page
    assert (tmp_path / "sweep.tex").read_text().count(r"\\") == 5


@pytest.mark.parametrize(
    ("verdicts", "chosen"),
    [
        ("leaks inconclusive", None),
        ("resisted leaks resisted", 2),
        ("leaks resisted inconclusive", 1),
        ("resisted leaks", None),
    ],
)
def test_a_setting_is_not_named_if_more_noise_leaked(verdicts, chosen):
    settings = [SimpleNamespace(verdict=verdict) for verdict in verdicts.split()]
    assert Series("", settings).least_noise is (None if chosen is None else settings[chosen])


def test_a_killed_sweep_resumes_and_leaves_no_process(tmp_path):
    command = [sys.executable, "-m", "secure_fcil", "sweep", DIGITS, "--out", tmp_path, "--epsilon", "off,1"]
    command += ["--vary", "split.clients=2,3", "--set", "method.rounds=1", "--effort", "0.05", "--jobs", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as sweep:
        while not (done := list(tmp_path.glob("cells/*/attack.json"))):
            assert sweep.poll() is None
            time.sleep(0.02)
        children = psutil.Process(sweep.pid).children(recursive=True)
        sweep.kill()
    left = psutil.wait_procs(children, timeout=5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    written = done[0].stat().st_mtime_ns
    resumed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "of which 1 are done" in resumed.stderr
    assert done[0].stat().st_mtime_ns == written
    assert [(row["split.clients"], row["epsilon"]) for row in rows(tmp_path)] == [
        ("2", "off"),
        ("2", "1.0"),
        ("3", "off"),
        ("3", "1.0"),
    ]
    with pytest.raises(ConfigError, match=r"In the cell .* method\.rounds was 1 and is now 5"):
        secure_fcil.sweep(DIGITS, tmp_path, vary={"split.clients": [4, 2]})
    assert len(list(tmp_path.glob("cells/*"))) == 4


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dfil": [1, -1]}, ConfigError, "privacy.dfil = -1"),
        ({"dfil": "off,1"}, ConfigError, "not a list"),
        ({"seeds": []}, ConfigError, "at least one"),
        ({"seeds": range(2000)}, ConfigError, "at most 1,000"),
        ({"seeds": [1], "vary": {"seed": [2]}}, ConfigError, "twice"),
        ({"vary": {"split.client": [2]}}, ConfigError, "Did you mean 'clients'"),
        ({"dfil": ["off", 1], "epsilon": ["off", 1]}, PrivacyError, "In the cell dfil=1.0_epsilon=1.0"),
        ({"epsilon": ["off", 1], "target": "latents"}, ConfigError, "releases no latents"),
        ({"target": "membership"}, ConfigError, "compares reconstructions"),
        ({"jobs": 0}, ConfigError, "jobs = 0"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell_runs(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        secure_fcil.sweep(config("hr"), tmp_path / "out", **options, **DATA)
    assert not (tmp_path / "out").exists()


def test_cells_are_distinct_and_their_names_are_safe():
    axes = {"privacy.dfil": [1, 1.0, None, "off"], "model.backbone": ["../a:b", "../A:b"]}
    names = [cell.name for cell in grid(DIGITS, (), axes, None)]
    assert len({name.casefold() for name in names}) == len(names) == 4
    assert not any("/" in name for name in names)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("off, 10,1e-2", ["off", 10, 0.01]),
        ("[1, 2],[2,1]", [[1, 2], [2, 1]]),
        ("mlp,cnn", ["mlp", "cnn"]),
        ("", []),
    ],
)
def test_values_between_commas(text, values):
    assert parse_values(text) == values


def test_a_users_text_stays_text(monkeypatch):
    sweep = SimpleNamespace(rows=[SimpleNamespace(figures={"key": "=1+1", "cost": -1.5})])
    assert files._csv(sweep).splitlines()[1] == "'=1+1,-1.5"
    monkeypatch.setattr(files, "table", lambda _: [[r"\input{a_b}", "5%"]])
    assert r"\textbackslash{}input\{a\_b\} & 5\% \\" in files._latex(sweep)
