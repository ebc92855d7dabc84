"""Runs a job to its end, passing on its events, and turns a failure into the error that caused it."""

import re
import signal
from collections.abc import Callable
from pathlib import Path

from tuneloop.errors import OutOfMemory, ParamsError, RunError, TransientError, TuneloopError
from tuneloop.launch import BACKENDS
from tuneloop.launch.backend import Backend
from tuneloop.launch.events import Event
from tuneloop.launch.job import Job, JobFolder
from tuneloop.launch.pulse import Pulse

POLL_SECONDS = 0.2
START_MINUTES = 30
"""The least time that workers get to download and load a model."""
LOG_LINES_SHOWN = 15
ERRORS = {"run": RunError, "memory": OutOfMemory, "passing": TransientError, "peer": TransientError}
# As torchrun, DeepSpeed's launcher and Accelerate's each report it.
KILLED_WORKER = re.compile(r"(?:failed \(exitcode: -|return code = -|died with <Signals\.\w+: )(\d+)")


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
        raise _diagnose(backend, status)


def _watch(backend: Backend, on_event: Callable[[Event], None]) -> int:
    """A hung worker stalls the rest at their next collective, so silence from all of them is the sign of one."""
    folder, minutes = backend.folder, backend.job.launch.hang_minutes
    workers, under_way = Pulse(folder.workers_pulse), False
    while True:
        Pulse(folder.leader_pulse).beat()
        status = backend.wait(POLL_SECONDS)
        for event in folder.new_events():
            under_way = under_way or event.kind != "notice"
            on_event(event)
        if status is not None:
            return status
        if workers.silence() > 60 * (limit := minutes if under_way else max(minutes, START_MINUTES)):
            raise TransientError(
                f"The workers made no progress for {limit:g} minutes, and were stopped. If they were only slow, raise "
                f"launch.hang_minutes. Their output is in {folder.log_of(0)}."
            )


def _diagnose(backend: Backend, status: int) -> TuneloopError:
    folder = backend.folder
    failure, log = folder.first_failure(), folder.log_of(0).read_text(errors="replace")
    if failure and failure.cause == "input":
        return ParamsError(failure.message)
    see_log = (
        f"The workers' output is in {folder.log_of(failure.rank // backend.job.launch.processes if failure else 0)}."
    )
    killed = KILLED_WORKER.search(log)
    if (not failure or failure.cause == "peer") and (killed or status > 128):
        number = int(killed[1]) if killed else status - 128
        if number == signal.SIGKILL and backend.killed_for_memory():
            return OutOfMemory(f"The system killed a worker for lack of memory. {see_log}")
        mend = " If memory ran out, lower launch.micro_batch_size." if number == signal.SIGKILL else ""
        return TransientError(f"A worker was ended by signal {number} ({signal.strsignal(number)}).{mend} {see_log}")
    if failure:
        return ERRORS[failure.cause](f"{failure.message}\n{see_log}")
    ending = "\n".join(log.splitlines()[-LOG_LINES_SHOWN:])
    return TransientError(f"The workers ended with status {status}, after:\n{ending}\n{see_log}")
