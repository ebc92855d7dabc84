"""What a place to run workers must offer."""

from abc import ABC, abstractmethod

from tuneloop.launch.job import Job, JobFolder


class Backend(ABC):
    """The workers of one attempt at a job. They talk back only through the job's folder."""

    def __init__(self, job: Job, folder: JobFolder) -> None:
        self.job, self.folder = job, folder

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if the workers still run after this long."""

    @abstractmethod
    def stop(self) -> None:
        """End whatever still runs, and return when it has ended."""

    def killed_for_memory(self) -> bool:
        """Whether the system is known to have killed a worker because memory ran out."""
        return False
