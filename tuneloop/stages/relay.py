"""Runs workers, and passes what they report on to the terminal and to MLflow."""

import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

from tuneloop.console import Meter
from tuneloop.launch.events import Event, Notice, Progress, Step, Validation
from tuneloop.launch.job import Job
from tuneloop.launch.supervisor import run_job
from tuneloop.stages.run import PipelineRun
from tuneloop.training.job import SUMMARY, Summary, TrainJob

log = logging.getLogger(__name__)


def run_shown(label: str, job: Job, workplace: Path, record: Callable[[Step | Validation], None] | None = None) -> None:
    recent: deque[Step] = deque(maxlen=10)

    def show(event: Event) -> None:
        match event:
            case Notice():
                log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.text)
            case Progress():
                meter.update(event.done, event.total)
            case Step():
                recent.append(event)
                speed = sum(step.tokens for step in recent) / sum(step.seconds for step in recent)
                meter.update(event.step, event.total, f"loss {event.loss:.4f}", f"{speed:,.0f} tokens/s")
            case Validation():
                log.info("Validation loss %.4f after step %d.", event.loss, event.step)
        if record and isinstance(event, Step | Validation):
            record(event)

    with Meter(label) as meter:
        run_job(job, workplace, show)


def run_tracked(run: PipelineRun, job: TrainJob, workplace: Path, fingerprint: str) -> None:
    from tuneloop.registry.connection import Connection
    from tuneloop.registry.runs import LiveRun, Run

    live = LiveRun(Run.for_training(Connection(run.project), run.name, run.params, fingerprint))
    try:
        run_shown("train", job, workplace, live.log)
    except BaseException as error:
        live.close("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    live.close(Summary.read(job.output / SUMMARY))
