"""Runs a job to its end, passing on its events, and turns a failure into the error that caused it."""

import time
from collections.abc import Callable
from pathlib import Path

from tuneloop.errors import TransientError
from tuneloop.launch import BACKENDS
from tuneloop.launch.backend import Backend
from tuneloop.launch.diagnosis import as_error, first_failure
from tuneloop.launch.events import Event
from tuneloop.launch.job import Job, JobFolder
from tuneloop.launch.pulse import Pulse

POLL_SECONDS = 0.2
START_MINUTES = 30
"""The least time that workers get to download and load a model."""
AFTERMATH_SECONDS = 5
"""How long the others get to end by themselves once a worker has failed. They may never notice."""


def run_job(job: Job, workplace: Path, on_event: Callable[[Event], None]) -> None:
    """Each attempt gets a folder of its own in `workplace`, so that earlier logs can still be read."""
    folder = JobFolder(workplace / f"attempt-{len(list(workplace.glob('attempt-*'))) + 1}")
    job.write(folder.job_file)
    folder.events_file.touch()
    backend, status = BACKENDS[job.launch.backend](job, folder), None
    backend.start()
    try:
        status = _watch(backend, on_event)
    finally:
        folder.conclude(succeeded=status == 0)
        backend.stop()
    if status:
        raise as_error(backend, first_failure(backend, status))


def _watch(backend: Backend, on_event: Callable[[Event], None]) -> int:
    """A hung worker stalls the rest at their next collective, so silence from all of them is the sign of one."""
    folder, minutes = backend.folder, backend.job.launch.hang_minutes
    workers, under_way = Pulse(folder.workers_pulse), False
    all_well_at = time.monotonic()
    while True:
        Pulse(folder.leader_pulse).beat()
        status = backend.wait(POLL_SECONDS)
        for event in folder.new_events():
            under_way = under_way or event.kind != "notice"
            on_event(event)
        if status is not None:
            return status
        if not folder.first_failure():
            all_well_at = time.monotonic()
        elif time.monotonic() - all_well_at > AFTERMATH_SECONDS:
            return 1
        if workers.silence() > 60 * (limit := minutes if under_way else max(minutes, START_MINUTES)):
            raise TransientError(
                f"The workers made no progress for {limit:g} minutes, and were stopped. If they were only slow, raise "
                f"launch.hang_minutes. Their output is in {folder.log_of(0)}."
            )
