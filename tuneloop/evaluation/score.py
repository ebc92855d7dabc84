"""How the scores of examples make a metric."""

from collections.abc import Iterable
from typing import NamedTuple

LARGEST_EXPONENT = 600
"""Keeps the perplexity of a model that has diverged a finite number."""


class Score(NamedTuple):
    """One example's part in a metric, which is the sum of the totals over the sum of the weights.

    So a mean over rows, a loss per token and a micro-averaged F1 combine and resample in the same way.
    """

    total: float
    weight: float = 1


def combine(scores: Iterable[Score]) -> float:
    listed = list(scores)
    weight = sum(score.weight for score in listed)
    return sum(score.total for score in listed) / weight if weight else 0.0
