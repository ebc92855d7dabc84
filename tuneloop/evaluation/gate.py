"""Decides whether a candidate beats its baseline by more than chance would explain."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from tuneloop.config.schema import GateParams, Guard
from tuneloop.evaluation import statistics
from tuneloop.evaluation.job import Prediction, combine
from tuneloop.evaluation.metrics import METRICS

Pair = tuple[Prediction, Prediction]
"""The candidate's and the baseline's answer to one row."""


class Comparison(BaseModel):
    """`gain`, and its bounds, are positive where the candidate is better."""

    candidate: float
    baseline: float
    gain: float
    low: float
    high: float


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


def compare(pairs: Sequence[Pair], metric: str) -> Comparison:
    # Rows with one request are not independent, so they are resampled as one.
    requests: dict[str, list[list[float]]] = defaultdict(list)
    for ours, theirs in pairs:
        requests[ours.key].append([*ours.scores[metric], *theirs.scores[metric]])
    scores = np.array([np.sum(rows, axis=0) for rows in requests.values()], dtype=np.float64)
    sign = METRICS[metric].sign
    low, high = sorted(sign * bound + 0.0 for bound in statistics.interval(scores))
    return Comparison(
        candidate=combine(ours.scores[metric] for ours, _ in pairs),
        baseline=combine(theirs.scores[metric] for _, theirs in pairs),
        gain=sign * float(statistics.difference(scores.sum(axis=0))) + 0.0,
        low=low,
        high=high,
    )


def decide(candidate: Sequence[Prediction], baseline: Sequence[Prediction], gate: GateParams) -> Decision:
    assert gate.metric
    metric, names = gate.metric, list({name: None for row in candidate for name in row.scores if name in METRICS})
    if candidate[0].vocabulary != baseline[0].vocabulary:
        metric = METRICS[metric].across_tokenizers or metric
        names = [name for name in names if not METRICS[name].across_tokenizers]
    comparisons = {name: compare(pairs, name) for name in names if (pairs := pair_up(candidate, baseline, name))}
    pairs = pair_up(candidate, baseline, metric)
    examples, excluded = len({ours.key for ours, _ in pairs}), len(candidate) - len(pairs)

    outcome: Literal["passed", "rejected", "undecided"]
    if examples < gate.min_examples:
        trained = sum(ours.trained_on or theirs.trained_on for ours, theirs in zip(candidate, baseline, strict=True))
        left_out = f" ({trained} more were in a model's training data)" if trained else ""
        if excluded > trained:
            left_out += f" ({excluded - trained} more cannot be put to one model: gate on a metric of generated text)"
        outcome = "undecided"
        reason = (
            f"Too few examples to decide: {examples}{left_out}, and gate.min_examples is {gate.min_examples}. "
            "Add test rows, or raise data.test_fraction or evaluate.limit."
        )
    else:
        result, broken = comparisons[metric], list(_broken(gate.guards, candidate))
        beats = result.low > gate.min_gain
        outcome = "passed" if beats and not broken else "rejected"
        evidence = (
            f"{metric} went from {result.baseline:.4g} to {result.candidate:.4g} on {examples} examples, and the "
            f"gain's 95% lower bound of {result.low:.3g} is {'' if beats else 'not '}above {gate.min_gain:g}."
        )
        reason = " ".join([*broken, evidence])
    return Decision(
        outcome=outcome, reason=reason, metric=metric, examples=examples, excluded=excluded, comparisons=comparisons
    )


def _broken(guards: Mapping[str, Guard], candidate: Sequence[Prediction]) -> Iterator[str]:
    for name, guard in guards.items():
        value = round(combine(row.scores[name] for row in candidate if name in row.scores), statistics.DECIMALS)
        if guard.min is not None and value < guard.min:
            yield f"{name} is {value:.4g}, below its guard of {guard.min:g}."
        if guard.max is not None and value > guard.max:
            yield f"{name} is {value:.4g}, above its guard of {guard.max:g}."
