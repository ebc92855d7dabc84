"""Two models' scores on the same rows, side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from tuneloop.evaluation import statistics
from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.metrics import is_exponential, overall
from tuneloop.evaluation.metrics.base import Better
from tuneloop.evaluation.score import Score

Pair = tuple[Prediction, Prediction]
"""The candidate's and the baseline's answer to one row."""


class Comparison(BaseModel):
    """`gain`, and its bounds, are positive where the candidate is better."""

    candidate: float
    baseline: float
    gain: float
    low: float
    high: float
    better: Better = "higher"


def pair_up(candidate: Sequence[Prediction], baseline: Sequence[Prediction], metric: str) -> list[Pair]:
    """The rows that are a fair test of both: neither was trained on them, and both have a score."""
    pairs = zip(candidate, baseline, strict=True)
    return [pair for pair in pairs if all(metric in row.scores and not row.trained_on for row in pair)]


def compare(pairs: Sequence[Pair], metric: str, better: Better) -> Comparison:
    # Rows with one request are not independent, so they are resampled as one.
    requests: dict[str, list[list[float]]] = defaultdict(list)
    for ours, theirs in pairs:
        requests[ours.key].append([*ours.scores[metric], *theirs.scores[metric]])
    scores = np.array([np.sum(rows, axis=0) for rows in requests.values()], dtype=np.float64)
    sign, exponential = -1 if better == "lower" else 1, is_exponential(metric)
    low, high = sorted(sign * bound + 0.0 for bound in statistics.interval(scores, exponential=exponential))
    return Comparison(
        candidate=overall(metric, (ours.scores[metric] for ours, _ in pairs)),
        baseline=overall(metric, (theirs.scores[metric] for _, theirs in pairs)),
        gain=sign * float(statistics.difference(scores.sum(axis=0), exponential)) + 0.0,
        low=low,
        high=high,
        better=better,
    )


def is_clearly_worse(rows: Sequence[Prediction], metric: str, better: Better, bound: float) -> bool:
    """Whether a model's score lies beyond a number by more than chance would explain."""
    level = math.log(bound) if is_exponential(metric) else bound
    scored = [(row, row.scores[metric].weight) for row in rows if metric in row.scores]
    pairs = [
        (row, row.model_copy(update={"scores": {metric: Score(level * weight, weight)}})) for row, weight in scored
    ]
    return bool(pairs) and compare(pairs, metric, better).high < 0
