"""Runs a job to its end, passing on its events, and turns a failure into the error that caused it."""

import re
import signal
from collections.abc import Callable
from pathlib import Path

from tuneloop.errors import InputError, RunError, TransientError, TuneloopError
from tuneloop.launch import BACKENDS
from tuneloop.launch.events import Event
from tuneloop.launch.job import Job, JobFolder

POLL_SECONDS = 0.2
LOG_LINES_SHOWN = 15
ERRORS = {"input": InputError, "run": RunError, "passing": TransientError, "peer": TransientError}
KILLED_WORKER = re.compile(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)")


def run_job(job: Job, workplace: Path, on_event: Callable[[Event], None]) -> None:
    """Each attempt gets a folder of its own in `workplace`, so that earlier logs can still be read."""
    folder = JobFolder(workplace / f"attempt-{len(list(workplace.glob('attempt-*'))) + 1}")
    job.write(folder.job_file)
    folder.events_file.touch()
    backend = BACKENDS[job.launch.backend](job, folder)
    backend.start()
    try:
        status = None
        while status is None:
            status = backend.wait(POLL_SECONDS)
            for event in folder.new_events():
                on_event(event)
    finally:
        backend.stop()
    if status:
        raise _diagnose(folder, status)


def _diagnose(folder: JobFolder, status: int) -> TuneloopError:
    failure, log = folder.first_failure(), folder.log_file.read_text(errors="replace")
    if failure and failure.cause == "input":
        return InputError(failure.message)
    see_log = f"The workers' output is in {folder.log_file}."
    killed = KILLED_WORKER.search(log)
    if (not failure or failure.cause == "peer") and (killed or status > 128):
        number, who = (int(killed[1]), f"Worker {killed[2]}") if killed else (status - 128, "A worker")
        mend = " If memory ran out, lower launch.micro_batch_size." if number == signal.SIGKILL else ""
        return TransientError(f"{who} was ended by signal {number} ({signal.strsignal(number)}).{mend} {see_log}")
    if failure:
        return ERRORS[failure.cause](f"{failure.message}\n{see_log}")
    ending = "\n".join(log.splitlines()[-LOG_LINES_SHOWN:])
    return TransientError(f"The workers ended with status {status}, after:\n{ending}\n{see_log}")
