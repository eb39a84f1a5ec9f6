"""A client's results on its own records. They stay at its site."""

from pydantic import BaseModel

from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.reporting.stored import load_stored

FORMAT_VERSION = 1


class TaskResult(BaseModel):
    """Accuracy is on `test_records` of all classes so far. `epsilon` and `dfil` cover all runs."""

    test_records: int
    accuracy: float | None
    personal_accuracy: float | None
    epsilon: float | None
    dfil: float | None


class Part(BaseModel):
    """The client's `records` of a task. By the server's word, it is in `counted` of the task's totals."""

    records: int
    counted: int
    exchanges: int


class OwnResults(BaseModel):
    """`digests` tell again the records that each task trained on.

    Tasks are by number, from 1. One that went by while the client was away has no entry in `tasks`.
    """

    format_version: int = FORMAT_VERSION
    usable: int = 0
    held_out: int = 0
    skipped: dict[str, int] = {}
    parts: dict[int, Part] = {}
    digests: dict[int, str] = {}
    tasks: dict[int, TaskResult] = {}

    @classmethod
    def of(cls, site: Site, run: str) -> OwnResults:
        path = site / _file(run)
        return load_stored(cls, path, FORMAT_VERSION) if path.exists() else cls()

    def save(self, site: Site, run: str) -> None:
        site.write(_file(run), self.model_dump_json(indent=2).encode())


def _file(run: str) -> str:
    return f"{state_folder('client', run)}/results.json"
