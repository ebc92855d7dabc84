"""What the gate said about a version."""

from typing import Literal

from tuneloop.config.schema import GateParams
from tuneloop.evaluation.gate import Comparison
from tuneloop.records import Record

FILE, REPORT = "verdict.json", "report.html"
Outcome = Literal["promoted", "rejected", "undecided", "withheld"]


class Verdict(Record):
    name: str
    version: int
    weights_sha256: str
    verdict: Outcome
    """`withheld` passed the gate, in a run that may not move an alias."""
    reason: str
    against: str
    """The baseline, in words."""
    metric: str
    examples: int
    excluded: int
    metrics: dict[str, float]
    baseline: dict[str, float]
    """`metrics` and `baseline` are over all test rows, and `comparisons` over those that are fair to both."""
    comparisons: dict[str, Comparison]
    gate: GateParams
