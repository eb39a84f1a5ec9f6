from pathlib import Path

import pytest

from secure_fcil.errors import ConfigError
from secure_fcil.imports import load_object


def test_finds_nested_names():
    assert load_object("pathlib:Path.cwd", "method.name") == Path.cwd


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("json", "Write it as 'package.module:name'"),
        ("./code/net.py:build", "not as a file path"),
        ("absent_package.nets:build", "no module 'absent_package'.*PYTHONPATH"),
        ("json:laods", "has no 'laods'. Did you mean 'loads'"),
        ("lacks_dependency:build", "raised ModuleNotFoundError: No module named 'lacks'"),
        ("bad_syntax:build", "raised SyntaxError"),
    ],
)
def test_errors_name_the_setting_and_the_fix(reference, message, tmp_path, monkeypatch):
    (tmp_path / "lacks_dependency.py").write_text("import lacks")
    (tmp_path / "bad_syntax.py").write_text("def")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=f"^method.name = .*{message}"):
        load_object(reference, "method.name")
