"""What a run of a pipeline came to."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel

from tuneloop.console import redact
from tuneloop.evaluation.gate import Comparison
from tuneloop.registry.verdict import Outcome


class Result(BaseModel):
    """`tuneloop run --json` prints one for each pipeline."""

    name: str
    stages: dict[str, Literal["ran", "cached", "skipped"]]
    version: int
    weights_sha256: str
    promoted: bool
    verdict: Outcome
    reason: str
    against: str
    metric: str
    examples: int
    excluded: int
    metrics: dict[str, float]
    baseline: dict[str, float]
    comparisons: dict[str, Comparison]
    champion: int | None
    """Today's, which may have followed a verdict that is only being repeated."""
    artifacts: Path
    tracking_uri: Annotated[str, AfterValidator(redact)]
