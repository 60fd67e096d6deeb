"""How numbers are written, the same on the page, in Markdown and on the terminal."""

import math

from tunemill.benchmark.measurement import Ratio

NOTHING = "-"


def number(value: float | None) -> str:
    """Three significant digits, or all the digits before the point."""
    if value is None:
        return NOTHING
    if value == 0 or not math.isfinite(value) or abs(value) < 1e-3:
        return f"{value:.2g}"
    decimals = max(2 - math.floor(math.log10(abs(value))), 0)
    return f"{value:,.{decimals}f}"


def quality(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.4f}"


def shares(by_name: dict[str, float]) -> str:
    return ", ".join(f"{share(value)} {name}" for name, value in by_name.items())


def times(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.2f}x"


def interval(ratio: Ratio | None) -> str:
    if ratio is None or ratio.low is None or ratio.high is None:
        return ""
    return f"{ratio.low:.2f} to {ratio.high:.2f}"


def ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return NOTHING
    bounds = interval(ratio)
    return f"{times(ratio.value)} ({bounds})" if bounds else times(ratio.value)


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def share(value: float | None) -> str:
    """As `percent`, but never rounded to 0% or 100%."""
    if value is not None and 0 < value < 1:
        return {"0%": "<1%", "100%": ">99%"}.get(percent(value), percent(value))
    return percent(value)
