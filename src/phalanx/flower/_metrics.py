"""Clients' metrics and sample counts, which are as untrusted as their updates."""

import math
import statistics
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Claim(NamedTuple):
    rows: Any
    metrics: Mapping[Any, Any]


def _kind(value: Any) -> object:
    """What must agree among clients; None for a value that cannot be averaged."""
    if isinstance(value, list):
        return len(value) if all(_kind(item) == "number" for item in value) else None
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float):
        return "number" if -1e150 < value < 1e150 else None
    return type(value)


def is_number(value: Any) -> bool:
    return _kind(value) == "number"


def believed(claims: Mapping[Hashable, Claim], ratio: float) -> dict[Hashable, float]:
    """The counts that are numbers from 0 to `ratio` times the median."""
    counts = {key: c.rows for key, c in claims.items() if is_number(c.rows) and c.rows >= 0}
    positive = [count for count in counts.values() if count]
    most = ratio * statistics.median_low(positive) if positive else -math.inf
    return {key: count for key, count in counts.items() if count <= most}


def weights(claims: Mapping[Hashable, Claim], ratio: float) -> dict[Hashable, float]:
    """A client whose count is not believed gets the median one."""
    counts = believed(claims, ratio)
    usual = statistics.median_low([count for count in counts.values() if count] or [1])
    return {key: counts.get(key, usual) for key in claims}


def screen(
    claims: Mapping[Hashable, Claim], ratio: float
) -> tuple[dict[Hashable, Claim], dict[Hashable, str]]:
    """Claims that all hold the same metrics, those that most clients send, and why the rest of the
    metrics were dropped."""
    counts = believed(claims, ratio)
    forms = {key: {(k, _kind(v)) for k, v in claims[key].metrics.items()} for key in counts}
    votes = Counter(form for own in forms.values() for form in own if form[1] is not None)
    common = {form for form, count in votes.items() if 2 * count > len(forms)}
    names = {name for name, _ in common}
    kept, dropped = {}, {}
    for key, (rows, metrics) in claims.items():
        if key not in counts:
            dropped[key] = f"its count of examples, {rows!r:.40}, is not credible"
        elif lacking := sorted(name for name, _ in common - forms[key]):
            dropped[key] = f"{lacking[0]!r:.60} is missing, not finite, or of another type"
        else:
            kept[key] = Claim(rows, {k: v for k, v in metrics.items() if k in names})
            if stray := sorted(metrics.keys() - names):
                dropped[key] = f"{stray[0]!r:.60} is not sent by most clients"
    return (kept if any(claim.rows for claim in kept.values()) else {}), dropped
