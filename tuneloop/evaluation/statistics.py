"""How sure a paired gain is.

The interval comes from half-samples (Hartigan's typical values): keep each example with probability ½, recompute
the gain, and repeat. Its lower end is above zero just when a paired sign-flip test rejects, so two equal models are
told apart at the stated rate even on few rows, where a percentile bootstrap is too generous.
"""

import numpy as np
from numpy.typing import NDArray

from tuneloop.evaluation.score import LARGEST_EXPONENT

ALPHA = 0.05
DRAWS = 3999
CELLS_AT_ONCE = 4_000_000
DECIMALS = 9
"""Gains are rounded to this, so that float error never breaks a tie."""


def difference(sums: NDArray[np.float64], exponential: bool = False) -> NDArray[np.float64]:
    """First ratio less second. sums: (…, 4), the total and weight of one model and then of the other."""
    totals, weights = sums[..., 0::2], sums[..., 1::2]
    ratios = np.divide(totals, weights, out=np.zeros_like(totals), where=weights != 0)
    if exponential:
        ratios = np.exp(np.minimum(ratios, LARGEST_EXPONENT))
    return np.round(ratios[..., 0] - ratios[..., 1], DECIMALS)


def interval(scores: NDArray[np.float64], seed: int = 0, exponential: bool = False) -> tuple[float, float]:
    """The one-sided 95% lower and upper bounds of `difference`. scores: (independent examples, 4)."""
    generator, chunk = np.random.default_rng(seed), max(1, CELLS_AT_ONCE // len(scores))
    draws = []
    for start in range(0, DRAWS, chunk):
        kept = generator.integers(0, 2, (min(chunk, DRAWS - start), len(scores)), dtype=np.uint8)
        draws.append(difference(kept @ scores, exponential))
    ordered, tail = np.sort(np.concatenate(draws)), round(ALPHA * (DRAWS + 1))
    return float(ordered[tail - 1]), float(ordered[-tail])
