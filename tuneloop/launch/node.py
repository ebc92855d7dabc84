"""One machine's part in a job that a scheduler runs."""

import signal
from collections.abc import Callable

from tuneloop.launch.job import Failure, Job, JobFolder
from tuneloop.launch.local import LocalBackend
from tuneloop.launch.stopping import StopRequest

POLL_SECONDS = 0.5


def run_node(
    job: Job, folder: JobFolder, node: int, rendezvous: str, end: StopRequest, meanwhile: Callable[[], None]
) -> tuple[int, Failure | None]:
    """Gives the launcher's exit status, and the cause of one that is not 0."""
    backend = LocalBackend(job.model_copy(update={"launch": job.launch.but(rendezvous=rendezvous)}), folder, node)
    try:
        backend.start()
        while (status := backend.wait(POLL_SECONDS)) is None:
            meanwhile()
            if end.made and not job.resumes:
                return 128 + signal.SIGTERM, None
            if end.made:
                folder.stop_file.touch()
    finally:
        backend.stop()
        meanwhile()
    return status, backend.failure(status) if status else None
