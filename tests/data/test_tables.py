import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from secure_fcil.config import DataConfig
from secure_fcil.data.schema import Column
from secure_fcil.data.sources import load_data
from secure_fcil.errors import ConfigError, DataError

CLEAN = "city,weight,age,y\nOslo,1234.5,34,01\n#Bern,,51,NA\n,-0.25,29,01\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
COLUMNS = (Column("age"), Column("weight"), Column("city", ("#Bern", "Oslo")))
VALUES = [[34, 1234.5, 0, 1], [51, np.nan, 1, 0], [29, -0.25, 0, 0]]


@pytest.fixture
def load(tmp_path):
    def write(name, content):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / f"{name}.parquet")
            return str(tmp_path / f"{name}.parquet")
        (tmp_path / f"{name}[1]*.CSV").write_bytes(content.encode())
        return str(tmp_path / f"{name}[1]*.CSV")

    def load(train, test=None, **keys):
        paths = {"train": write("train", train), "test": write("test", test or train)}
        return load_data(DataConfig(**paths, **{"label": "y", **keys}), seed=0)

    return load


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "titles": "# Exported today\nPatients, by y\n\n" + GERMAN,
    "padded title": "y,,,\n,,,\n" + CLEAN,
    "a title with other delimiters": "Ward 3; east | 2020; draft\n" + CLEAN,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces between thousands": GERMAN.replace("1234", "1\u202f234"),
    "sep line": "sep=,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " ,\u00a0"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("#Bern", "city,weight,age,y\n#Bern"),
    "n/a and a typeset minus": CLEAN.replace(",,", ",n/a,").replace("-", "\u2212"),
    "other column order": "y,age,city,weight\n01,34,Oslo,1.2345e3\nNA,51,#Bern,\n01,29,,-.25\n",
    "Parquet": {
        "y": ["01", "NA", "01"],
        "city": pa.array(["Oslo", "#Bern", None]).dictionary_encode(),
        "age": pa.array([34, 51, 29], pa.uint8()),
        "weight": [1234.5, None, -0.25],
        "__index_level_0__": [7, 8, 9],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file_does(load, form):
    data = load(FORMS[form])
    assert (data.schema.columns, data.schema.classes, data.schema.shape) == (COLUMNS, ("01", "NA"), (4,))
    assert data.train.labels.tolist() == [0, 1, 0]
    np.testing.assert_array_equal(data.train.stored(), np.array(VALUES), strict=True)


def test_decimal_commas_under_a_title_are_not_the_delimiter(load):
    assert load("Title;\na;y\n1,5;p\n2,5;q\n").train.stored().tolist() == [[1.5], [2.5]]


def test_test_columns_match_by_name_and_an_unseen_category_is_zeros(load):
    data = load(CLEAN, "y;extra;weight;age;city\nNA;x;2,5;1;Rome\n")
    assert (data.test.stored().tolist(), data.test.labels.tolist()) == ([[1, 2.5, 0, 0]], [1])
    assert any("column 'city' has 1 cell with a category" in note for note in data.notes)


def test_columns_can_be_ignored_declared_categorical_or_empty(load):
    data = load(",zip,blank,y\n0,02,,p\n1,1,,q\n", ignore=["column 1"], categorical=["zip"])
    assert data.schema.columns == (Column("zip", ("02", "1")),)
    assert any("'blank', which is empty" in note for note in data.notes)


@pytest.mark.parametrize(("decimal", "values"), [(".", [[1.234], [5]]), (",", [[1234], [5]])])
def test_an_ambiguous_number_needs_the_decimal_mark(load, decimal, values):
    text = "a;y\n1.234;p\n5;q\n"
    with pytest.raises(DataError, match=r"Row 1 .* '1\.234'.*Set data\.decimal"):
        load(text)
    assert load(text, decimal=decimal).train.stored().tolist() == values
    assert load(text.replace(";", ",")).train.stored().tolist() == [[1.234], [5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("51", "<5"), "Row 2 .* '<5' in column 'age'"),
        (CLEAN.replace("51", "unknown"), "Row 2 .* 'unknown' in column 'age'"),
        (CLEAN.replace("51", '"5,1"'), "Row 2 .* '5,1' in column 'age'"),
        ("a,y\n5%,p\n7%,q\n", "Row 1 .* '5%'"),
        ('a,y\n"1,234",p\n7,q\n', "decimals or thousands"),
        (CLEAN.replace("51", "1e999"), "Row 2 .* inf in column 'age'"),
        ({"a": [1.0, np.inf], "y": ["p", "q"]}, "Row 2 .* inf in column 'a'"),
        ({"a": [1, 2], "y": [1.0, np.nan]}, "Row 2 .* no label"),
        ({"a": [[1], [2]], "y": ["p", "q"]}, "not numbers or text"),
        (CLEAN.replace("NA", " "), "Row 2 .* no label"),
        ("y,a,b\np,1,2\nq,3\n", "Row 2 .* fewer cells"),
        ("y,a,b\np,1,2\nq,3,4,5\n", "Row 2 .* more cells"),
        ('y,a\np,"x\nq,z\np,z\n', "quotation mark on line 2"),
        ('"y";"a";"b"\n\np;1,5;x\nq;2,5;"z\np;3,5;z\n', "quotation mark on line 4"),
        ('y\ta\np\tx\nq\t"a "b" c"\n', "quotation mark on line 3"),
        ("a,y\n1,1\n2,1.0\n3,2\n", "both '1' and '1.0'"),
        (CLEAN + "Total,1234.25,114,\n", "Row 4 .* no label"),
        ("a,a,y\n1,2,p\n", "two columns named 'a'"),
        (",a,y\n0,2,p\n", "put 'column 1' in data.ignore"),
        (CLEAN.replace("#Bern", "OSLO"), "both 'OSLO' and 'Oslo'"),
        ("id,y\n" + "".join(f"P{row},{row % 2}\n" for row in range(12)), "identifier.*data.ignore"),
        ("a,y\n", "no records"),
        ("y\np\nq\n", "no columns to learn from"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(load, content, message):
    with pytest.raises(DataError, match=message):
        load(content)


def test_a_missing_test_column_names_the_near_match(load):
    with pytest.raises(DataError, match="column 'age'\\. Did you mean 'Age'"):
        load(CLEAN, CLEAN.replace("age", "Age"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"label": None}, "data.label is not set.*'city', 'weight', 'age', 'y'"),
        ({"label": "Y"}, "Did you mean 'y'"),
        ({"ignore": ["City"]}, "data.ignore .* Did you mean 'city'"),
        ({"categorical": ["ages"]}, "data.categorical .* Did you mean 'age'"),
        ({"scale": {"city": {"mean": 0.0, "std": 1.0}}}, "not a numeric column"),
    ],
)
def test_column_names_in_the_config_are_checked(load, keys, message):
    with pytest.raises(ConfigError, match=message):
        load(CLEAN, **keys)


def test_a_wrong_label_is_named_when_quoted_cells_hold_semicolons(load):
    with pytest.raises(ConfigError, match="Did you mean 'Y'"):
        load('"a","Y"\n"x;z","p"\n"x","q"\n')


def test_quoted_cells_keep_delimiters_quotes_and_line_breaks(load):
    data = load('a,y\n"x, z",p\n"say ""x""",q\n"two\r\nlines",p\n6",q\n')
    assert data.schema.columns == (Column("a", ('6"', 'say "x"', "two\nlines", "x, z")),)
    assert data.train.stored().argmax(axis=1).tolist() == [3, 1, 2, 0]


def test_an_accent_is_the_same_however_it_is_stored(load):
    data = load("a,y\nZ\u00fcrich,p\nZu\u0308rich,q\nOslo,q\n", "a,y\nZu\u0308rich,p\n")
    assert data.schema.columns == (Column("a", ("Oslo", "Z\u00fcrich")),)
    assert data.train.stored().tolist() == [[0, 1], [0, 1], [1, 0]]
    assert data.test.stored().tolist() == [[0, 1]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "a.csv").write_text(CLEAN.replace("Oslo", "Z\u00fcrich"), encoding=encoding)
    with pytest.raises(DataError, match="not UTF-8"):
        load_data(DataConfig(train=str(tmp_path / "a.csv"), label="y"), seed=0)


def test_a_parquet_test_file_fits_a_csv_training_file(load):
    data = load(
        "a,smoker,y\n1.5,true,1\n2,false,2\n", {"y": [2.0, 1.0], "smoker": [True, None], "a": ["2,5", None]}
    )
    np.testing.assert_array_equal(data.test.stored(), [[2.5, 0, 1], [np.nan, 0, 0]])
    assert data.test.labels.tolist() == [1, 0]


def test_parquet_shards_are_joined_and_must_share_their_columns(tmp_path):
    config = DataConfig(train=str(tmp_path), test=str(tmp_path), label="y")
    pq.write_table(pa.table({"a": [1, 2], "y": ["p", "q"]}), tmp_path / "part-0.parquet")
    pq.write_table(pa.table({"y": ["p"], "a": [3.5]}), tmp_path / "part-1.parquet")
    data = load_data(config, seed=0)
    assert (data.train.stored().tolist(), data.train.labels.tolist()) == ([[1], [2], [3.5]], [0, 1, 0])
    pq.write_table(pa.table({"y": ["p"], "b": [4]}), tmp_path / "part-2.parquet")
    with pytest.raises(DataError, match=r"part-2\.parquet lacks the column 'a'"):
        load_data(config, seed=0)


def test_a_folder_of_tables_is_split_by_their_names(tmp_path):
    config = DataConfig(train=str(tmp_path), label="y")
    (tmp_path / "Train.csv").write_text(CLEAN)
    (tmp_path / "val.tsv").write_text("age\tweight\tcity\ty\n7\t8\tOslo\tNA\n")
    data = load_data(config, seed=0)
    assert (len(data.train), data.test.stored().tolist()) == (3, [[7, 8, 0, 1]])
    (tmp_path / "train.tsv").touch()
    with pytest.raises(DataError, match="a split in two formats"):
        load_data(config, seed=0)
