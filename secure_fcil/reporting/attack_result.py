"""attack.json. docs/attacks.md describes every field."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field

from secure_fcil.reporting.stored import load_stored, save_stored, write_file

FILE_NAME = "attack.json"
FOLDER = "attacks"
FORMAT_VERSION = 1

Target = Literal["latents", "features", "prototypes", "gradients", "membership"]
TARGETS: tuple[Target, ...] = get_args(Target)
Verdict = Literal["leaks", "resisted", "inconclusive"]


class _Figures(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Estimate(_Figures):
    """A mean or a rate, and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Score(_Figures):
    name: str
    victims: int
    mse: Estimate
    psnr: Estimate | None
    ssim: Estimate | None
    reidentified: Estimate
    copied: int
    worst_mse: float
    column_mse: dict[str, float] | None


class Finding(_Figures):
    """What the attackers with one view achieved. `picture` is a PNG, which is never part of the JSON."""

    view: str
    verdict: Verdict
    reason: str
    gallery: int
    auxiliary: int
    prior_mse: float
    attacks: list[Score]
    baseline: Score
    controls: list[Score]
    by_class_size: list[Score] = []
    linked: Estimate | None = None
    labels_recovered: float | None = None
    picture: bytes | None = Field(None, exclude=True, repr=False)

    @property
    def closest(self) -> Score:
        return min(self.attacks, key=lambda score: score.mse.value)

    @property
    def most_identifying(self) -> Score:
        return max(self.attacks, key=lambda score: score.reidentified.value)


class Guessing(_Figures):
    """An attacker's best set of guesses at which canaries were in the training data."""

    name: str
    guesses: int
    correct: int
    epsilon_lower_bound: float


class Audit(_Figures):
    canaries: int
    trainings: int
    epsilon_claimed: float | None
    epsilon_lower_bound: float
    attacks: list[Guessing]
    control: Guessing


class AttackResult(_Figures):
    format_version: Literal[1] = 1
    target: Target
    verdict: Verdict
    reason: str
    threshold: float
    dfil: float | None = None
    bound_unbiased: float | None = None
    unbiased_exists: bool | None = None
    bound_van_trees: float | None = None
    prior_std: float | None = None
    prior_mse: float | None = None
    best_mse: float | None = None
    reidentified: float | None = None
    findings: list[Finding] = []
    audit: Audit | None = None
    notes: list[str] = []
    public: bool = False
    options: dict[str, object] = {}
    seconds: float = 0.0

    def save(self, directory: Path) -> None:
        """As the run's latest attack, and as its attack on this target."""
        folder = directory / FOLDER
        for stale in folder.glob(f"{self.target}-*.png"):
            stale.unlink()
        for number, finding in enumerate(self.findings, 1):
            if finding.picture:
                write_file(folder / f"{self.target}-{number}.png", finding.picture)
        save_stored(self, folder / f"{self.target}.json")
        save_stored(self, directory / FILE_NAME)

    @classmethod
    def load_all(cls, directory: Path, *, show_records: bool = False) -> list[Self]:
        """A run's attack on each target. Pictures come with it for public data, or if asked for."""
        results, folder = [], directory / FOLDER
        for path in filter(Path.exists, (folder / f"{target}.json" for target in TARGETS)):
            result = load_stored(cls, path, FORMAT_VERSION)
            findings = [
                finding.model_copy(update={"picture": picture.read_bytes()})
                if (picture := folder / f"{result.target}-{number}.png").exists()
                and (result.public or show_records)
                else finding
                for number, finding in enumerate(result.findings, 1)
            ]
            results.append(result.model_copy(update={"findings": findings}))
        return results
