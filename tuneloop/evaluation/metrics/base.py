"""What a metric decides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.score import Score

Better = Literal["higher", "lower"] | None
"""None for a metric that only describes, which a guard can bound but a gate cannot improve."""
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""Scripts that put no spaces between words, and so are scored by character."""


@dataclass(frozen=True)
class Metric:
    score: Callable[[Prediction], Score | None]
    """None for a row that it says nothing about."""
    better: Better
    across_tokenizers: str | None = None
    """The metric to compare in its place when two models' tokens differ."""
    breakdown: Callable[[Sequence[Prediction]], Mapping[str, Sequence[Score]]] | None = None
    """Each row's score within each of some classes. Reported as `METRIC_CLASS`, and not gated."""
    starts_at_zero: bool = False
    """Whether it is a distance from the base model, whose own score is then no yardstick."""
    together: Callable[[Sequence[Prediction]], Sequence[Score]] | None = None
    """For a metric in which one row's score depends on the others."""
    exponential: bool = False
    """Whether its value is e to the power of its combined scores."""

    def scores(self, rows: Sequence[Prediction]) -> Sequence[Score | None]:
        return self.together(rows) if self.together else list(map(self.score, rows))
