"""Works out why a job's workers ended."""

import re
import signal
import time

from tuneloop.errors import OutOfMemory, ParamsError, RunError, TransientError, TuneloopError
from tuneloop.launch.backend import Backend
from tuneloop.launch.job import Failure

LOG_LINES_SHOWN = 15
ERRORS = {"run": RunError, "memory": OutOfMemory, "passing": TransientError, "peer": TransientError}
# As torchrun, DeepSpeed's launcher and Accelerate's each report it.
KILLED_WORKER = re.compile(r"(?:failed \(exitcode: -|return code = -|died with <Signals\.\w+: )(\d+)")


def first_failure(backend: Backend, status: int, node: int = 0) -> Failure:
    """What a worker said; or, where one died without a word, what this node's log shows."""
    reported, log = backend.folder.first_failure(), backend.folder.log_of(node).read_text(errors="replace")
    killed = KILLED_WORKER.search(log)
    if reported and (reported.cause != "peer" or not (killed or status > 128)):
        return reported
    failure = Failure(rank=node * backend.job.launch.processes, time=time.time(), cause="passing", message="")
    number = int(killed[1]) if killed else status - 128
    if number <= 0:
        ending = "\n".join(log.splitlines()[-LOG_LINES_SHOWN:])
        failure.message = f"The workers ended with status {status}, after:\n{ending}"
    elif number == signal.SIGKILL and backend.killed_for_memory():
        failure.cause, failure.message = "memory", "The system killed a worker for lack of memory."
    else:
        mend = " If memory ran out, lower launch.micro_batch_size." if number == signal.SIGKILL else ""
        failure.message = f"A worker was ended by signal {number} ({signal.strsignal(number)}).{mend}"
    return failure


def as_error(backend: Backend, failure: Failure) -> TuneloopError:
    if failure.cause == "input":
        return ParamsError(failure.message)
    log = backend.folder.log_of(failure.rank // backend.job.launch.processes)
    return ERRORS[failure.cause](f"{failure.message}\nThe workers' output is in {log}.")
