"""Runs a job to its end, passing on its events, and turns a failure into the error that caused it."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from tuneloop.errors import RunError
from tuneloop.launch import BACKENDS
from tuneloop.launch.backend import Backend
from tuneloop.launch.detached import SUBMISSION, Detached
from tuneloop.launch.events import Event
from tuneloop.launch.job import Job, JobFolder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


def run_job(job: Job, workplace: Path, on_event: Callable[[Event], None]) -> None:
    """`workplace` belongs to this work alone, so a job that a killed run left there is taken up, and not repeated."""
    earlier = next((backend for backend in submitted(type(job), workplace) if backend.take_up(job)), None)
    backend, status = earlier or next_attempt(job, workplace), None
    try:
        if not earlier:
            backend.folder.create(job)
            backend.start()
        while status is None:
            status = backend.wait(POLL_SECONDS)
            for event in backend.folder.new_events():
                on_event(event)
    finally:
        backend.stop()
    if status:
        raise backend.error(status)
    backend.collect(job.output)


def next_attempt(job: Job, workplace: Path) -> Backend:
    """Each attempt gets a folder of its own, so that earlier logs can still be read."""
    folder = JobFolder(workplace / f"attempt-{len(list(workplace.glob('attempt-*'))) + 1}")
    return BACKENDS[job.launch.backend](job, folder)


def submitted(kind: type[Job], workplace: Path) -> Iterator[Detached]:
    for file in workplace.glob(f"attempt-*/{SUBMISSION}"):
        job = kind.read((folder := JobFolder(file.parent)).job_file)
        backend = BACKENDS[job.launch.backend](job, folder)
        assert isinstance(backend, Detached)
        yield backend


def abandon(kind: type[Job], workplace: Path) -> None:
    """Cancel what a killed run left running, once nobody wants its result."""
    for backend in submitted(kind, workplace):
        try:
            if not backend.look().ended:
                log.warning("%s trains on earlier data or params, and is cancelled.", backend.title)
                backend.cancel()
            backend.file.unlink()
        except RunError as error:
            log.warning("%s, of an earlier run, may still be running. %s", backend.title, error)
