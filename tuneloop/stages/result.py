"""What a run of a pipeline came to."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from tuneloop.console import redact
from tuneloop.registry.verdict import Verdict


class Result(Verdict):
    """`tuneloop run --json` prints one for each pipeline."""

    stages: dict[str, Literal["ran", "cached", "skipped"]]
    promoted: bool
    champion: int | None
    """Today's, which may have followed a verdict that is only being repeated."""
    artifacts: Path
    tracking_uri: Annotated[str, AfterValidator(redact)]
