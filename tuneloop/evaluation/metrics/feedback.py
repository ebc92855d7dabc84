"""Scores of rewards and preferences. An examiner or a reward has measured them, and a row may lack one."""

from dataclasses import replace

from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.metrics.base import Better, Metric
from tuneloop.evaluation.score import Score


def _measured(name: str, better: Better, scale: float = 1) -> Metric:
    return Metric(lambda row: Score(scale * row.measured[name]) if name in row.measured else None, better)


def _accuracy(row: Prediction) -> Score | None:
    if (margin := row.measured.get("margin")) is None:
        return None
    return Score(100 * (margin > 0) if margin else 50)


REWARD = _measured("reward", "higher")
POSITIVE_RATE = _measured("positive", "higher", 100)
KL = replace(_measured("kl", "lower"), starts_at_zero=True)
MARGIN = replace(_measured("margin", "higher"), starts_at_zero=True)
ACCURACY = Metric(_accuracy, "higher")
