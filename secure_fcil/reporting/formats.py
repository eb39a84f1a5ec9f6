"""How reports and tables write their values."""

import re
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secure_fcil.reporting.attack_result import Estimate

MISSING = "n/a"


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:z.1%}"


def spent(budget: float) -> str:
    """Three digits, rounded up, so that the page never shows less leakage than was measured."""
    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(f'{budget:.12g}')):g}"


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula. A plain number, such as -1, is none."""
    if not isinstance(value, str) or re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", value):
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def rate(estimate: Estimate) -> str:
    return f"{percent(estimate.value)} ({percent(estimate.low)} to {percent(estimate.high)})"


def figure(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3g}"


def interval(estimate: Estimate | None) -> str:
    return MISSING if estimate is None else f"{figure(estimate.value)} ± {estimate.high - estimate.value:.2g}"
