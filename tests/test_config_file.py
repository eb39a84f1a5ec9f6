from pathlib import Path

import pytest

from secure_fcil.config_file import load_config
from secure_fcil.errors import ConfigError
from secure_fcil.methods.registry import method_class, method_settings

TEXT = '[data]\ntrain = "files/train.csv"\n\n[tasks]\ncount = 5\n'
EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.toml"))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "run.toml").write_text(TEXT)
    return path


def test_the_defaults_are_encrypted_and_analytic(path):
    config = load_config(path)
    assert (config.privacy.encryption, config.privacy.epsilon, config.method.name) == (True, None, "analytic")


def test_paths_in_a_file_are_relative_to_it_and_those_set_to_the_working_directory(path):
    config = load_config(path, ["data.test=held out.csv"])
    assert config.data.train == str(path.parent / "files" / "train.csv")
    assert config.data.test == str(Path.cwd() / "held out.csv")


def test_a_file_saved_by_notepad_reads_the_same(path):
    clean = load_config(path)
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert load_config(path) == clean


def test_overrides_are_toml_values_or_text(path):
    sets = ["privacy.epsilon = 8", "method.name=fedprok", "tasks.order=[2, 1]", "privacy.encryption=false"]
    config = load_config(path, sets)
    assert (config.privacy.epsilon, config.method.name, config.tasks.order) == (8.0, "fedprok", [2, 1])
    assert load_config(config, ["privacy.epsilon=off"]).privacy.model_dump(exclude_defaults=True) == {
        "encryption": False
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("privacy.epsilom=8", "privacy.epsilom is not a setting. Did you mean 'epsilon'?"),
        ("privcy.epsilon=8", "privcy is not a setting. Did you mean 'privacy'?"),
        ("epsilon=8", "Did you mean privacy.epsilon?"),
        ("method.epsilon=8", "Did you mean privacy.epsilon?"),
        ("tasks.seed=8", "belongs at the top level"),
        ("method.rigde=1", "method.rigde is not a setting. Did you mean 'ridge'?"),
        ("data.scale.age={mean=1, sd=2}", "data.scale.age.sd is not a setting. Did you mean 'std'?"),
        ("method.name=FedProk", "Did you mean 'fedprok'?"),
        ("method.name=json:loads", "must name a subclass"),
        ("privacy.epsilon=0", "privacy.epsilon = 0 is wrong: it should be greater than or equal to 0.01."),
        ("privacy.epsilon=nan", "finite"),
        ("privacy.epsilon=0,5", "decimal point"),
        ("privacy.encryption=False", "true or false"),
        ("privacy=8", "must be a section"),
        ("tasks.sizes=[2]", "exactly one of count, sizes and classes"),
        ("federation.clients_per_round=9", "more than split.clients = 3"),
        ("federation.timeout=1e10", "less than or equal"),
        ("tasks.count.x=1", "count is a value"),
        ("epsilon", "not key=value"),
    ],
)
def test_a_mistake_is_named_with_its_fix(path, override, message):
    with pytest.raises(ConfigError) as error:
        method_settings(load_config(path, [override]).method)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "data is missing"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (TEXT.replace('"', "\u201c").encode(), "straight quotes"),
        (TEXT.replace("files/", "C:\\Users\\").encode(), "backslashes"),
    ],
)
def test_an_unreadable_file_names_the_cause(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_config(path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_is_valid(example):
    config = load_config(example)
    assert isinstance(method_settings(config.method), method_class(config.method.name).Settings)
