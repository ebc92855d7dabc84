"""Bounds that a candidate must keep, whatever it gains on the gate's metric."""

from collections.abc import Iterator

from tuneloop.config.schema import Guard
from tuneloop.evaluation.statistics import DECIMALS


def compares(guard: Guard) -> bool:
    return bool(guard.model_dump(exclude_none=True).keys() - {"min", "max"})


def breaches(name: str, guard: Guard, value: float, paired: tuple[float, float] | None) -> Iterator[str]:
    """A sentence for each broken bound.

    `value` is over all of the candidate's rows. `paired` is its score and the baseline's, on the rows fair to both.
    """
    for key, bound in guard.model_dump(exclude_none=True).items():
        side, _, kind = key.partition("_")
        score, limit, origin = value, bound, ""
        if kind and paired:
            score, baseline = paired
            # A ratio above 1 means more, even of a baseline below zero.
            limit = baseline + (bound if kind == "change" else (bound - 1) * abs(baseline))
            origin = f" ({key} {bound:g} on the baseline's {baseline:.4g})"
        elif kind:
            continue
        if round(limit - score if side == "min" else score - limit, DECIMALS) > 0:
            yield f"{name} is {score:.4g}, {'below' if side == 'min' else 'above'} its guard of {limit:.4g}{origin}."
