"""Jobs that a scheduler runs. They outlive a flow that is killed, and the next one takes them up."""

import logging
import re
import secrets
import time
from abc import abstractmethod
from typing import ClassVar, NamedTuple

from tuneloop.errors import RunError, TransientError, TuneloopError
from tuneloop.launch.backend import Backend
from tuneloop.launch.job import Job, JobFolder
from tuneloop.records import Record

log = logging.getLogger(__name__)

SUBMISSION = "submission.json"
SHORTEST_PAUSE, LONGEST_PAUSE = 1.0, 15.0
"""Seconds between questions to the scheduler, which has many users. They grow as a job goes on."""
ENDING_SECONDS = 150


class Submission(Record):
    """Written before the job is submitted, so that no crash can leave a job that nothing knows of."""

    name: str
    cancelled: bool = False


class State(NamedTuple):
    text: str
    ended: bool = False
    error: TuneloopError | None = None


class Detached(Backend):
    scheduler: ClassVar[str]

    def __init__(self, job: Job, folder: JobFolder) -> None:
        super().__init__(job, folder)
        self.file = folder.path / SUBMISSION
        self.submission = Submission.read(self.file) if self.file.exists() else Submission(name=_new_name(folder))
        self.state, self.in_touch = State(""), True
        self.began = self.next_look = time.monotonic()

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def look(self) -> State:
        """A job that the scheduler does not know has ended."""

    @abstractmethod
    def relay(self) -> None:
        """Pass on what the job has printed since the last call."""

    @abstractmethod
    def cancel(self) -> None: ...

    @property
    def name(self) -> str:
        return self.submission.name

    @property
    def title(self) -> str:
        return f"{self.scheduler} job {self.name}"

    def start(self) -> None:
        self.submission.write(self.file)
        self.submit()

    def take_up(self, wanted: Job) -> bool:
        """Whether this job of an earlier run has done, or is doing, what is wanted. If not, it is ended."""
        try:
            self.state = self.look()
        except RunError as error:
            mend = f"An earlier run submitted {self.title}. If you know that it has ended, delete {self.file}."
            raise type(error)(f"{error}\n{mend}") from error
        ours, theirs = (job.launch.but(micro_batch_size=1, evaluation="local") for job in (self.job, wanted))
        if not self.state.error and (self.state.ended or (ours == theirs and not self.submission.cancelled)):
            log.info("Following %s, which an earlier run submitted, and is %s.", self.title, self.state.text)
            return True
        if not self.submission.cancelled:
            why = f"is {self.state.text}" if self.state.ended else "has another `launch`"
            log.warning("%s, which an earlier run submitted, %s. A new job takes its place.", self.title, why)
        self.end()
        return False

    def wait(self, seconds: float) -> int | None:
        time.sleep(seconds)
        if (now := time.monotonic()) < self.next_look:
            return None
        self.next_look = now + min(max(SHORTEST_PAUSE, (now - self.began) / 30), LONGEST_PAUSE)
        try:
            state = self.look()
        except TransientError as error:
            if self.in_touch:
                log.warning("%s The job is left running, and is asked after until there is an answer.", error)
            self.in_touch = False
            return None
        self.relay()
        if state.text != self.state.text:
            log.info("%s is %s.", self.title, state.text)
        self.state, self.in_touch = state, True
        return int(bool(state.error)) if state.ended else None

    def error(self, status: int) -> TuneloopError:
        assert self.state.error
        return self.state.error

    def stop(self) -> None:
        """It does not wait. A job that is still ending is waited for by the run that takes its place."""
        if self.state.error:
            self.file.unlink(missing_ok=True)
        elif self.file.exists() and not self.state.ended:
            try:
                if self.look().ended:
                    return
                self.cancel()
                Submission(name=self.name, cancelled=True).write(self.file)
                log.info("%s is cancelled.", self.title)
            except RunError as error:
                log.error(
                    "%s could not be cancelled, and may still run. The next run takes it up. %s", self.title, error
                )

    def end(self) -> None:
        """Cancel it, and wait until it can no longer write a checkpoint."""
        deadline = time.monotonic() + ENDING_SECONDS
        if not self.look().ended:
            self.cancel()
        while not self.look().ended:
            if time.monotonic() > deadline:
                raise TransientError(f"{self.title} was cancelled, and has not ended yet.")
            time.sleep(SHORTEST_PAUSE)
        self.file.unlink(missing_ok=True)


def _new_name(folder: JobFolder) -> str:
    """One that no other job has had, and that tells the pipeline and the stage. SageMaker's rules are the strictest."""
    workplace = folder.path.parent
    words = f"tuneloop {workplace.parent.name[:28]} {workplace.name.partition('-')[0][:8]} {secrets.token_hex(6)}"
    return "-".join(re.findall("[A-Za-z0-9]+", words))
