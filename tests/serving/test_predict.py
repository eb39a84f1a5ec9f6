"""`predict` on files as people save them, and on model folders that cannot be trusted."""

import base64
import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

import secure_fcil
from secure_fcil.cli.main import app
from secure_fcil.errors import ConfigError, DataError
from secure_fcil.reporting.formats import csv_cell
from secure_fcil.serving import inputs
from secure_fcil.serving.card import sha256
from tests.serving import tables

MODEL = Path(__file__).parent / "format-1"
ROWS = tables.table(12, 1)


@pytest.fixture
def clean(tmp_path):
    return tables.save(tmp_path / "clean.csv", ROWS)


def assert_same(first, second):
    assert first.classes == second.classes
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-5)


def test_a_table_scores_as_in_its_run_and_class_names_stay_text(tmp_path):
    run, model, out = tmp_path / "run", tmp_path / "model", tmp_path / "labels.csv"
    result = secure_fcil.run(tables.config(tmp_path), run, in_process=True)
    for command in (["export", run, "--out", model], ["predict", model, tmp_path / "test.csv", "--out", out]):
        assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    header, *rows = csv.reader(out.read_text().splitlines())
    assert (header, rows[0][0]) == (["row", "class", "score"], "1")
    assert {row[1] for row in rows} == {"$x^$", "../a", "<script>", "'=1+1"}
    truth = [csv_cell(row[-1]) for row in tables.table(40, 1)[1:]]
    assert np.mean([row[1] == name for row, name in zip(rows, truth, strict=True)]) == result.last_accuracy
    form = json.loads((model / "model.json").read_text())["preprocessing"]
    assert form["columns"][2] == {"name": "ward", "categories": ["north", "süd"]}
    assert form["scaling"]["time"]["mean"] == pytest.approx(1_700_000_008.5, abs=1)

    page = secure_fcil.report(run).read_text()
    assert "<script" not in page
    assert all(name in page for name in ("&lt;script&gt;", "=1+1", "$x^$", "../a"))
    plots = [base64.b64decode(plot).decode() for plot in re.findall(r"svg\+xml;base64,([^\"]+)", page)]
    assert plots and not any(name in plot for plot in plots for name in tables.CLASSES)
    assert not list(tmp_path.rglob("a"))

    (tmp_path / "train.csv").unlink()
    with pytest.raises(DataError, match=r"export needs the data of .*train\.csv does not exist"):
        secure_fcil.export(run, model)


def test_a_model_of_format_1_still_gives_its_scores(clean):
    found = secure_fcil.predict(MODEL, clean)
    assert found.classes[:4] == ["$x^$", "../a", "<script>", "=1+1"]
    np.testing.assert_allclose(found.scores[:4], [0.66665, 0.59159, 0.81066, 1.05608], atol=1e-4)


def test_tables_as_people_save_them_give_the_same_labels_in_any_batch_size(tmp_path, clean, monkeypatch):
    expected = secure_fcil.predict(MODEL, clean)
    lines = [f" {ward} ;{dose.replace('.', ',')};x; {time};" for time, dose, ward, _ in ROWS]
    saved = tmp_path / "SAVED.CSV"
    saved.write_bytes("\r\n".join(["\ufeffNew patients, May", "", *lines[:3], ";;;;", *lines[3:]]).encode())
    pq.write_table(pyarrow.csv.read_csv(clean), tmp_path / "t.Parquet")
    numbered = [[str(number or ""), *row] for number, row in enumerate(ROWS)]
    monkeypatch.setattr(inputs, "BATCH_VALUES", 20)
    for path in (saved, tmp_path / "t.Parquet", tables.save(tmp_path / "t.tsv", numbered, "\t")):
        assert_same(secure_fcil.predict(MODEL, path), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\ntime,Dose,ward\n1,2,north", r"lacks 1 column .*'dose'\. Did you mean 'Dose'"),
        ("time,dose,ward\n1,<5,north", r"Row 1 .* '<5' .* empty the cell, or set --decimal\.$"),
        ("time;dose;ward\n1;1,234;north", r"decimals or thousands\. Set --decimal"),
        ("time,dose,ward\n", "holds no records"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause_and_writes_nothing(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        secure_fcil.predict(MODEL, tmp_path / "t.csv", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_a_decimal_mark_can_be_given_and_a_new_category_is_noted(tmp_path):
    (tmp_path / "a.csv").write_text("time;dose;ward\n1700000004;1,234;west")
    (tmp_path / "b.csv").write_text("time,dose,ward\n1700000004,1.234,")
    found = secure_fcil.predict(MODEL, tmp_path / "a.csv", decimal=",")
    assert_same(found, secure_fcil.predict(MODEL, tmp_path / "b.csv"))
    assert "'ward' has 1 cell with a category" in found.notes[0]


def test_a_value_in_another_unit_is_noted(tmp_path, clean):
    (tmp_path / "t.csv").write_text("time,dose,ward\n1700000004,,north\n1700000004000,1,north")
    (note,) = secure_fcil.predict(MODEL, tmp_path / "t.csv").notes
    assert re.search(r"'time' has 1 value .* row 2", note)
    assert not secure_fcil.predict(MODEL, clean).notes


def test_only_earlier_predictions_are_replaced(tmp_path, clean):
    for _ in range(2):
        secure_fcil.predict(MODEL, clean, tmp_path / "out.csv")
    with pytest.raises(ConfigError, match="not a file of predictions"):
        secure_fcil.predict(MODEL, clean, clean)


def test_images_score_as_in_their_run_and_leave_no_cache(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        for shade, name in enumerate(("=1+1", "-1")):
            (folder := tmp_path / split / name / "May").mkdir(parents=True)
            for number in range(6):
                pixels = random.integers(0, 200, (6 + number, 9, 3), np.uint8)
                pixels[..., shade] += 20
                Image.fromarray(pixels).save(folder / f"{number}.PNG")
    data = {"train": str(tmp_path / "train"), "test": str(tmp_path / "test"), "image_size": 4}
    result = secure_fcil.run(tables.SETTINGS | {"data": data}, tmp_path / "run", in_process=True)
    model = secure_fcil.export(tmp_path / "run", tmp_path / "model")

    monkeypatch.setenv("SECURE_FCIL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "test" / "readme.txt").touch()
    found = secure_fcil.predict(model, tmp_path / "test", tmp_path / "out.csv")
    truth = [name.partition("/")[0] for name in found.records]
    assert np.mean(np.array(found.classes) == truth) == result.last_accuracy
    assert "skipped 1 file" in found.notes[0]
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert (rows[0][0], rows[-1][0]) == ("file", "'=1+1/May/5.PNG")
    assert {row[1] for row in rows[1:]} == {"-1", "'=1+1"}

    last = tmp_path / "test" / found.records[-1]
    pq.write_table(pyarrow.table({"image": [last.read_bytes()]}), tmp_path / "one.parquet")
    for path in (last, tmp_path / "one.parquet"):
        assert secure_fcil.predict(model, path).scores == pytest.approx(found.scores[-1:], abs=1e-5)
    assert not (tmp_path / "cache").exists()

    x = random.integers(0, 256, (5, 8, 8, 3), np.uint8)
    np.savez(tmp_path / "whole.npz", x=np.asfortranarray(x))
    np.savez_compressed(tmp_path / "streamed.npz", x=x)
    monkeypatch.setattr(inputs, "BATCH_VALUES", 400)
    assert_same(*(secure_fcil.predict(model, tmp_path / f"{name}.npz") for name in ("whole", "streamed")))
    np.savez(tmp_path / "objects.npz", x=np.array([[None]]))
    np.savez(tmp_path / "flat.npz", x=np.zeros((2, 48)))
    last.write_bytes(b"")
    for path, message in [
        ("objects.npz", "Python objects"),
        ("flat.npz", r"takes images of shape \(3, 4, 4\)"),
        ("out.csv", "takes images"),
        ("model", "holds no images"),
        ("test", r"5\.PNG cannot be read"),
    ]:
        with pytest.raises(DataError, match=message):
            secure_fcil.predict(model, tmp_path / path)


def test_predict_never_opens_the_program_and_notices_other_weights(tmp_path, clean):
    model = shutil.copytree(MODEL, tmp_path / "model")
    (model / "model.pt2").unlink()
    assert_same(secure_fcil.predict(model, clean), secure_fcil.predict(MODEL, clean))
    (model / "model.safetensors").write_bytes(b"other")
    with pytest.raises(DataError, match=r"not the one that model\.json describes"):
        secure_fcil.predict(model, clean)
    (model / "model.json").write_text('{"format_version": 2}')
    with pytest.raises(DataError, match="Upgrade"):
        secure_fcil.predict(model, clean)
    with pytest.raises(DataError, match=r"holds no model\.json"):
        secure_fcil.predict(tmp_path, clean)


@pytest.mark.parametrize(
    "operator", ["aten.from_file.default", "aten.save.default", "python.eval", "aten.__class__.__init__"]
)
def test_a_graph_may_call_only_tensor_operators(tmp_path, clean, operator):
    model = shutil.copytree(MODEL, tmp_path / "model")
    graph = {"steps": [{"name": "y", "operator": operator, "args": [], "kwargs": {}}], "output": "y"}
    save_file({"unused": torch.zeros(1)}, model / "model.safetensors", {"graph": json.dumps(graph)})
    card = json.loads((model / "model.json").read_text())
    card["sha256"]["model.safetensors"] = sha256(model / "model.safetensors")
    (model / "model.json").write_text(json.dumps(card))
    with pytest.raises(DataError, match="not a known tensor operator"):
        secure_fcil.predict(model, clean)
