"""How hard an attack tries, and what counts as resisting it."""

from typing import Any

from pydantic import Field

from secure_fcil.config import Section
from secure_fcil.config_file import validated


class Options(Section):
    """docs/attacks.md describes each."""

    victims: int = Field(500, ge=1, le=100_000)
    auxiliary: int = Field(60_000, ge=16, le=10_000_000)
    effort: float = Field(1.0, ge=0.01, le=1000)
    threshold: float = Field(0.05, gt=0, lt=1)
    prior_std: float = Field(0.1, ge=1e-6, le=1e6)

    def given(self) -> dict[str, Any]:
        """The others have defaults, some of which depend on the target."""
        return self.model_dump(exclude_unset=True)

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        return validated(cls, {name: value for name, value in given.items() if value is not None})
