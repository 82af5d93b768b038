"""How sure an agreement is, when it comes from few samples."""

from __future__ import annotations

import warnings
from typing import Any

from scipy import stats

ENOUGH = 100


def counted_agreement(agreeing: int, count: int) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    low, high = stats.binomtest(agreeing, count).proportion_ci(method="wilson")
    return {
        "agreement": agreeing / count,
        "agreement_count": count,
        "agreement_interval": [float(low), float(high)],
    }


def warn_if_few(summary: dict[str, Any], remedy: str, suffix: str = "") -> None:
    if (count := summary.get(f"agreement_count{suffix}", ENOUGH)) < ENOUGH:
        low, high = summary[f"agreement_interval{suffix}"]
        summary["warning"] = (
            f"Too few samples: the agreement is from {count}, so on new data it may be anything "
            f"from {low:.0%} to {high:.0%}. Pass {ENOUGH} or more as {remedy}."
        )
        warnings.warn(summary["warning"], stacklevel=2)
