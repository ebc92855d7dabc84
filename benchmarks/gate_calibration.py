"""How often the gate promotes one of two equally good models. It should be 5%.

python benchmarks/gate_calibration.py
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tuneloop.evaluation.statistics import interval

TRIALS = 10_000
Scores = tuple[NDArray[np.float64], NDArray[np.float64]]
"""The totals of both models (2, examples), and their weights."""


def rouge_like(random: np.random.Generator, n: int) -> Scores:
    return 100 * random.beta(2, 4, (2, n)), np.ones(n)


def token_losses(random: np.random.Generator, n: int) -> Scores:
    tokens = random.geometric(0.05, n).astype(float)
    return random.gamma(tokens, size=(2, n)) * random.lognormal(size=n), tokens


def exact_matches(random: np.random.Generator, n: int) -> Scores:
    return 100.0 * (random.random((2, n)) < 0.5), np.ones(n)


def rate(draw: Callable[[np.random.Generator, int], Scores], n: int) -> float:
    random, promoted = np.random.default_rng(n), 0
    for _ in range(TRIALS):
        (ours, theirs), weights = draw(random, n)
        promoted += interval(np.stack([ours, weights, theirs, weights], axis=1))[0] > 0
    return promoted / TRIALS


if __name__ == "__main__":
    print(f"{TRIALS:,} trials each; the standard error is {math.sqrt(0.05 * 0.95 / TRIALS):.2%}")
    for draw in (rouge_like, token_losses, exact_matches):
        print(f"{draw.__name__:<14}", *(f"{rate(draw, n):.1%} at {n}" for n in (30, 50, 200)), sep="  ", flush=True)
