"""Says what a stage did."""

import logging

from tuneloop.cache.store import Output
from tuneloop.data import DATA, report
from tuneloop.stages.run import PipelineRun

log = logging.getLogger(__name__)


def announce_notes(run: PipelineRun) -> PipelineRun:
    for note in run.foreign.notes:
        log.warning("%s", note)
    return run


def announce(name: str, output: Output) -> Output:
    stage = output.manifest.stage
    counts = report.DataReport.read(output.path / DATA / report.FILE).summary() if stage == "prepare" else None
    log.info("%s: %s %s%s", name, stage, "ran" if output.ran else "is cached", f" ({counts})" if counts else "")
    return output
