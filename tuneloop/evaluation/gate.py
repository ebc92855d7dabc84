"""Decides whether a candidate beats its baseline by more than chance would explain."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from tuneloop.config.schema import GateParams
from tuneloop.evaluation import guards, statistics
from tuneloop.evaluation.job import Prediction
from tuneloop.evaluation.metrics import METRICS, is_exponential, overall
from tuneloop.evaluation.metrics.base import Better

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


class Decision(BaseModel):
    outcome: Literal["passed", "rejected", "undecided"]
    reason: str
    metric: str
    examples: int
    """Distinct requests that both models were compared on."""
    excluded: int
    """Rows left out because a model was trained on them, or has no score for them."""
    comparisons: dict[str, Comparison]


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


def decide(
    candidate: Sequence[Prediction], baseline: Sequence[Prediction], gate: GateParams, better: Mapping[str, Better]
) -> Decision:
    """`better` has every metric to compare."""
    assert gate.metric
    stand_ins = {}
    if candidate[0].vocabulary != baseline[0].vocabulary:
        stand_ins = {name: other for name in better if name in METRICS and (other := METRICS[name].across_tokenizers)}
    metric = stand_ins.get(gate.metric, gate.metric)
    comparisons = {
        name: compare(pairs, name, better[name])
        for name in better
        if name not in stand_ins and (pairs := pair_up(candidate, baseline, name))
    }
    pairs = pair_up(candidate, baseline, metric)
    examples, excluded = len({ours.key for ours, _ in pairs}), len(candidate) - len(pairs)

    outcome: Literal["passed", "rejected", "undecided"]
    if examples < gate.min_examples:
        trained = sum(ours.trained_on or theirs.trained_on for ours, theirs in zip(candidate, baseline, strict=True))
        left_out = f" ({trained} more were in a model's training data)" if trained else ""
        if excluded > trained:
            left_out += (
                f" ({excluded - trained} more have no {metric} for one model: gate on a metric of generated text)"
            )
        outcome = "undecided"
        reason = (
            f"Too few examples to decide: {examples}{left_out}, and gate.min_examples is {gate.min_examples}. "
            "Add test rows, or raise data.test_fraction or evaluate.limit."
        )
    else:
        paired = {name: (each.candidate, each.baseline) for name, each in comparisons.items()}
        result, found = comparisons[metric], guards.check(gate.guards, candidate, paired)
        beats = result.low > gate.min_gain
        outcome = "rejected" if found.broken or not beats else "undecided" if found.unchecked else "passed"
        evidence = (
            f"{metric} went from {result.baseline:.4g} to {result.candidate:.4g} on {examples} examples, and the "
            f"gain's 95% lower bound of {result.low:.3g} is {'' if beats else 'not '}above {gate.min_gain:g}."
        )
        reason = " ".join([*found.broken, *found.unchecked, evidence, *found.waived])
    return Decision(
        outcome=outcome, reason=reason, metric=metric, examples=examples, excluded=excluded, comparisons=comparisons
    )
