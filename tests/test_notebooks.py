from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def kinds_of_output(notebook):
    return [
        sorted(
            {kind for output in cell.outputs for kind in output.get("data", [output.get("name")])}
            - {"stderr"}
        )
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_it_runs_from_top_to_bottom_and_is_stored_with_its_outputs(path, tmp_path):
    stored, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    NotebookClient(fresh, resources={"metadata": {"path": tmp_path}}).execute()
    assert kinds_of_output(fresh) == kinds_of_output(stored)
    assert any("image/png" in kinds for kinds in kinds_of_output(stored))
