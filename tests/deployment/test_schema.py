"""`init`, `add-task`, and each site's own data against the declared schema."""

from functools import partial

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import secure_fcil
from secure_fcil.cli.logs import start_logging
from secure_fcil.data.own import load_own_data
from secure_fcil.deployment.site import Site
from secure_fcil.errors import ConfigError, DataError, PrivacyError
from tests.deployment.sites import Federation

ROWS = [(20 + n, "FM"[n % 2], 1.5 + n % 7, ["Normal", "Pneumonia"][n % 3 == 0]) for n in range(60)]
CLEAN = "age,sex,crp,diagnosis\n" + "".join(f"{a},{s},{c},{d}\n" for a, s, c, d in ROWS)


def drafted(folder, sample, **options):
    secure_fcil.init(sample, "hub.example.org:8443", folder, **{"epsilon": 8.0} | options)
    config = folder / "federation.toml"
    config.write_text(config.read_text().replace("confirmed = false", "confirmed = true"))
    return Site(folder)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "sample.CSV").write_text(CLEAN)
    return drafted(tmp_path / "site", tmp_path / "sample.CSV", label="diagnosis")


def own(site, text):
    (site / "data.csv").write_bytes(text.encode())
    return load_own_data(site.settings()[0])


def images(folder, **counts):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", (12, 12), number).save(folder / name / f"{number}.PNG")


def test_a_draft_needs_confirming_and_a_stated_epsilon(tmp_path):
    (tmp_path / "s.csv").write_text(CLEAN)
    secure_fcil.init(tmp_path / "s.csv", "hub.example.org:8443", tmp_path, label="diagnosis")
    with pytest.raises(PrivacyError, match=r"does not state privacy\.epsilon"):
        secure_fcil.provision([], tmp_path)
    with pytest.raises(PrivacyError, match="is a draft"):
        secure_fcil.client(tmp_path, overrides=["privacy.epsilon=off"])
    with pytest.raises(ConfigError, match="exists"):
        secure_fcil.init(tmp_path / "s.csv", "hub.example.org:8443", tmp_path, label="diagnosis")
    with pytest.raises(ConfigError, match="a host and a port"):
        secure_fcil.init(tmp_path / "s.csv", "https://hub.example.org", tmp_path / "other")


def test_a_table_is_drafted_with_rough_scales_and_planned_without_data(table):
    data = table.settings()[0].data
    assert (data.numeric, data.categories) == (["age", "crp"], {"sex": ["F", "M"]})
    assert (data.scale["age"].mean, data.scale["age"].std) == (50, 20)
    assert secure_fcil.plan(table / "federation.toml").epsilon <= 8


def test_a_table_as_another_hospital_saves_it_gives_the_same_records(table):
    rows = (
        f" {d} ;p{n};{str(c).replace('.', ',')};{s};{a}\r\n;;;;\r\n" for n, (a, s, c, d) in enumerate(ROWS)
    )
    messy = own(table, "\ufeffExport 2026\r\n\r\ndiagnosis;patient; crp ;sex;age\r\n" + "".join(rows))
    clean = own(table, CLEAN)
    assert messy.fingerprints == clean.fingerprints
    assert len(clean.train) + len(clean.test) == 60
    assert "column 'patient' is not used" in messy.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Pneumonia", "pneumonia", "'pneumonia', which data.classes lacks. Did you mean 'Pneumonia'"),
        ("Pneumonia", "Pnuemonia", "Did you mean 'Pneumonia'"),
        (",M,", ",m,", "Row 2 .* has 'm' in column 'sex'.* Did you mean 'M'"),
        ("crp", "CRP", "column 'crp'. Did you mean 'CRP'"),
    ],
)
def test_a_near_match_is_named(old, new, message, table):
    with pytest.raises(DataError, match=message):
        own(table, CLEAN.replace(old, new))


def test_skipped_records_are_counted_and_a_new_task_moves_no_earlier_one(tmp_path):
    images(tmp_path / "sample", **{"stage 1": 3, "stage 2": 3})
    site = drafted(tmp_path / "site", tmp_path / "sample")
    images(site / "data", **{"stage 0": 9, "stage 2": 30})
    (site / "data/stage 2/notes.txt").touch()
    before = load_own_data(site.settings()[0])
    assert before.skipped == {"the class 'stage 0' is not in data.classes": 9}
    assert "skipped 1 file of other types" in before.notes[0]
    assert set(before.train.labels) == {1}

    assert [secure_fcil.add_task([name], site.folder).number for name in ("stage 0", " stage 0")] == [2, 2]
    after = load_own_data(site.settings()[0])
    assert (after.skipped, after.digest(0)) == ({}, before.digest(0))
    assert set(after.train.labels[after.tasks[1]]) == {2}
    assert "# All of this section is public" in (site / "federation.toml").read_text()


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["Normal"], "in an earlier task"),
        (["pneumonia"], "too like the class 'Pneumonia'"),
        (["a", "a"], "twice"),
    ],
)
def test_a_task_needs_new_classes(classes, message, table):
    before = (table / "federation.toml").read_text()
    with pytest.raises(ConfigError, match=message):
        secure_fcil.add_task(classes, table.folder)
    assert (table / "federation.toml").read_text() == before


def test_a_client_adds_a_task_once_it_has_the_records_or_says_that_it_has_none(table):
    secure_fcil.request("ann", table.folder)
    own(table, CLEAN + "".join(f"{age},F,2.5,covid\n" for age in range(30)))
    before = (table / "federation.toml").read_text()
    with pytest.raises(DataError, match=r"no record of 'flu' to train on.*--without-records"):
        secure_fcil.add_task(["flu"], table.folder)
    assert (table / "federation.toml").read_text() == before
    assert secure_fcil.add_task(["flu"], table.folder, without_records=True).records == {"flu": 0}
    added = secure_fcil.add_task(["covid"], table.folder, overrides={"data.test": table / "data.csv"})
    assert (added.number, added.records) == (3, {"covid": 30})
    assert table.settings()[0].data.test is None


def test_a_site_may_have_other_categories_and_only_later_classes_if_it_says_so(table):
    with table.editing() as document:
        document["data"].update(open_categories=["sex"], skip_classes=["covid"])
    assert "30 cells with a category" in own(table, CLEAN.replace(",M,", ",X,")).notes[0]
    later = own(table, CLEAN.replace("Normal", "covid").replace("Pneumonia", "covid"))
    assert (len(later.train), sum(later.skipped.values())) == (0, 60)
    with pytest.raises(ConfigError, match=r"data\.open_categories names 'Sex'.*Did you mean 'sex'"):
        secure_fcil.plan(table / "federation.toml", overrides={"data.open_categories": ["Sex"]})


def test_a_column_of_names_is_not_drafted_for_all_to_read(tmp_path):
    rows = (f"{age},person {age // 3},{diagnosis}\n" for age, _, _, diagnosis in ROWS)
    (tmp_path / "s.csv").write_text("age,patient,diagnosis\n" + "".join(rows))
    with pytest.raises(DataError, match="'patient' has 21 different values, some in fewer than 5 rows"):
        drafted(tmp_path / "site", tmp_path / "s.csv", label="diagnosis")
    drafted(tmp_path / "site", tmp_path / "s.csv", label="diagnosis", overrides={"data.ignore": ["patient"]})
    assert "person" not in (tmp_path / "site/federation.toml").read_text()


def test_a_model_past_the_upload_limit_is_refused_before_anything_runs(table):
    with pytest.raises(ConfigError, match=r"more than deployment\.max_upload_bytes = 1,000"):
        secure_fcil.plan(table / "federation.toml", overrides={"deployment.max_upload_bytes": 1000})


def test_a_site_exports_its_model_and_writes_scalars(tmp_path):
    with Federation(tmp_path, "pfedmxf", names=["ann"]) as federation:
        federation.start("hub").start("ann", before=partial(start_logging, tmp_path / "board")).finish()
    data = np.load(federation / "sample.npz")
    for client in (None, "ann"):
        model = secure_fcil.export(federation / "ann", tmp_path / f"model-{client}", client=client)
        found = secure_fcil.predict(model, federation / "sample.npz")
        assert np.mean(np.array(found.classes) == data["y"].astype(str)) > 0.9
    with pytest.raises(ConfigError, match="kept by the clients alone"):
        secure_fcil.export(federation / "hub", tmp_path / "none")
    scalars = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("accuracy")
    assert [scalar.step for scalar in scalars] == [1, 2]
