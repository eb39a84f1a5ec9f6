"""The analytic method's keys."""

from pydantic import Field, PositiveFloat

from secure_fcil.config import Section

MAX_WIDTH = 8192


class AnalyticSettings(Section):
    random_features: int | None = Field(None, ge=0, le=MAX_WIDTH)
    ridge: PositiveFloat = 0.1
