import base64
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from secure_fcil.errors import ConfigError, DataError
from secure_fcil.reporting import formats
from secure_fcil.reporting.metrics import Score, summarise
from secure_fcil.reporting.report import write_report
from secure_fcil.reporting.result import Result

FORMAT_1 = Path(__file__).parent / "format-1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.words += data.split()


def run(directory, **changes):
    Result(**Result.load(FORMAT_1).model_dump() | changes).save(directory)
    return directory


def test_one_run(tmp_path):
    path = write_report([run(tmp_path)])
    assert path == tmp_path / "report.html"
    page = Page(path)
    for expected in [
        "analytic · 2 tasks · 4 classes · 2 clients",
        "Last accuracy 62.5%",
        "Forgetting 50.0%",
        "Differential privacy On ε = 2.95, δ = 1e-05",
        "Encryption On",
        "(dFIL) Off",
        "1 100.0 2 50.0 75.0",
        "1.2 MB 890 bytes 1 min 15 s",
        "client-1 1,200 0 1,200 2.95",
        "Treated as public The class list",
        "Notes The test records were held out.",
        "data.train animals",
        "secure-fcil 0.1.0",
    ]:
        assert expected in page.text
    assert len(page.links) == 3
    for link in page.links:
        svg = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_guarantees_are_told_apart_for_each_run(tmp_path):
    other = run(tmp_path / "b", epsilon=None, delta=None, encrypted=False, dfil_spent=0.1)
    text = Page(write_report([run(tmp_path / "a"), other])).text
    assert re.search(
        "privacy On ε = 2.95, δ = 1e-05 A .* Off B Nothing bounds.*"
        "Encryption On A .* Off B The server could read.*On dFIL = 0.1 B .* Off A No dFIL",
        text,
    )
    assert "may not be comparable" not in text


@pytest.mark.parametrize(
    ("changes", "remark"),
    [({"config": {"data": {"train": "plants"}}}, "data settings"), ({"tasks": [["cat"], ["dog"]]}, "tasks")],
)
def test_remark_on_runs_that_differ(tmp_path, changes, remark):
    runs = [run(tmp_path / "a" / "out"), run(tmp_path / "b" / "out", **changes)]
    text = Page(write_report(runs)).text
    assert f"differ in their {remark}, so" in text
    assert "A a/out" in text
    assert "Learning A a/out B b/out" in text


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path):
    name = '"><script>$\\frac{$ {{ 1 }} 猫'
    changes = {
        "method": name,
        "tasks": [[name], ["b"]],
        "notes": [name],
        "public": [name],
        "clients": [{"name": name, "records": [0, 0]}],
        "config": {name: name},
    }
    page = Page(write_report([run(tmp_path / name, **changes), FORMAT_1]))
    assert "script" not in page.tags
    assert f"A {name} {name} · 2 tasks" in page.text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("steps", "records"), [(1, 4), (3, 0), (50, 4)])
def test_few_tasks_many_tasks_and_no_test_records(tmp_path, steps, records):
    total = np.full(steps, records)
    summary = summarise([Score(total // 2, total, total)] * steps, [[step] for step in range(steps)])
    directory = run(
        tmp_path, **summary.model_dump(), tasks=[[f"c{step}"] for step in range(steps)], clients=[]
    )
    text = Page(write_report([directory])).text
    assert f"Last accuracy {'50.0%' if records else 'n/a'}" in text
    assert f"Forgetting {'0.0%' if steps == 50 else 'n/a'}" in text


def test_destinations(tmp_path):
    assert write_report([FORMAT_1], tmp_path / "new" / "page.html").is_file()
    assert write_report([FORMAT_1], tmp_path) == tmp_path / "report.html"
    with pytest.raises(DataError, match="cannot be written"):
        write_report([FORMAT_1], tmp_path / "report.html" / "page.html")
    with pytest.raises(ConfigError, match="no run to report on"):
        write_report([])


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (formats.spent, 0.1, "0.1"),
        (formats.spent, 1.0001, "1.01"),
        (formats.spent, 1000.0, "1000"),
        (formats.percent, -0.0001, "0.0%"),
        (formats.size, 999_990, "1.0 MB"),
        (formats.duration, 59.99, "1 min 0 s"),
        (formats.duration, 7400, "2 h 3 min"),
    ],
)
def test_formats(write, value, text):
    assert write(value) == text


def test_reporting_does_not_import_torch():
    code = "import sys, secure_fcil.reporting.report; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
