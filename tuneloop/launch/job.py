"""The folder through which a stage and its workers talk: a job goes in, and events and failures come out."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import TypeAdapter

from tuneloop.config.schema import LaunchParams
from tuneloop.launch.events import Event
from tuneloop.records import Record

EVENTS: TypeAdapter[Event] = TypeAdapter(Event)


class Job(Record):
    module: ClassVar[str]
    """What each worker runs, with the job folder as its last argument."""
    always_distributed: ClassVar[bool] = False
    """Whether even a lone worker needs a process group."""

    launch: LaunchParams
    output: Path

    @property
    def devices_per_worker(self) -> int:
        return 1


class Failure(Record):
    """Why one worker gave up."""

    rank: int
    time: float
    cause: Literal["input", "run", "memory", "passing", "peer"]
    """`peer` means that it only noticed the loss of another worker."""
    message: str


@dataclass
class JobFolder:
    path: Path
    events_read: int = 0

    @property
    def job_file(self) -> Path:
        return self.path / "job.json"

    def log_of(self, node: int) -> Path:
        """All that one machine's workers and their launcher print."""
        return self.path / (f"workers-{node}.log" if node else "workers.log")

    @property
    def workers_pulse(self) -> Path:
        return self.path / "workers.pulse"

    @property
    def leader_pulse(self) -> Path:
        return self.path / "leader.pulse"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    def emit(self, event: Event) -> None:
        with self.events_file.open("a", encoding="utf-8") as file:
            file.write(event.model_dump_json() + "\n")

    def new_events(self) -> list[Event]:
        """The whole lines that have arrived since the last call."""
        with self.events_file.open("rb") as file:
            file.seek(self.events_read)
            lines = [line for line in file.readlines() if line.endswith(b"\n")]
        self.events_read += sum(map(len, lines))
        return [EVENTS.validate_json(line) for line in lines]

    def record(self, failure: Failure) -> None:
        failure.write(self.path / f"failure-{failure.rank}.json")

    def first_failure(self) -> Failure | None:
        failures = map(Failure.read, self.path.glob("failure-*.json"))
        return min(failures, key=lambda failure: (failure.cause == "peer", failure.time), default=None)

    def claim(self, node: int) -> bool:
        """True for only one of the machines that ask to be this node."""
        try:
            self.log_of(node).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def conclude(self, succeeded: bool) -> None:
        # A rename, which works even when the disk is full.
        with suppress(FileNotFoundError):
            self.leader_pulse.rename(self.path / ("succeeded" if succeeded else "failed"))

    def succeeded(self) -> bool | None:
        """None while the attempt has no outcome."""
        return True if (self.path / "succeeded").exists() else False if (self.path / "failed").exists() else None
