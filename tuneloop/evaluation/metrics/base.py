"""What a metric decides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tuneloop.evaluation.job import Prediction, Score


@dataclass(frozen=True)
class Metric:
    score: Callable[[Prediction], Score | None]
    """None for a row that it says nothing about."""
    better: Literal["higher", "lower"] | None
    """None for one that only describes, which a guard can bound but a gate cannot improve."""
    across_tokenizers: str | None = None
    """The metric to compare in its place when two models' tokens differ."""
    breakdown: Callable[[Sequence[Prediction]], Mapping[str, Sequence[Score]]] | None = None
    """Each row's score within each of some classes. Reported as `METRIC_CLASS`, and not gated."""

    @property
    def sign(self) -> int:
        return -1 if self.better == "lower" else 1
