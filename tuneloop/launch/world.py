"""A worker's view of its job: its rank, its device, and the others."""

import os
import re
import resource
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self, TypeVar

import torch
import torch.distributed as dist

from tuneloop.config.schema import LaunchParams
from tuneloop.errors import InputError, ParamsError, RunError, TransientError
from tuneloop.launch.events import Event
from tuneloop.launch.job import Failure, Job, JobFolder

J = TypeVar("J", bound=Job)
T = TypeVar("T")

LOST_PEER = re.compile(r"\b(gloo|nccl)\b", re.IGNORECASE)


@dataclass(frozen=True)
class World:
    folder: JobFolder
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, folder: JobFolder, launch: LaunchParams) -> Self:
        device = _device(launch)
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls(folder, device)
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        return cls(folder, device, dist.get_rank(), dist.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def emit(self, event: Event) -> None:
        if self.leads:
            self.folder.emit(event)

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def barrier(self) -> None:
        self.sum(0)

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _device(launch: LaunchParams) -> torch.device:
    gpus = 0 if launch.device == "cpu" else torch.cuda.device_count()
    if launch.device != "cuda" and not gpus:
        return torch.device("cpu")
    if launch.processes > gpus:
        raise ParamsError(
            f"launch.processes is {launch.processes}, and this machine has {gpus} GPUs that torch can use. "
            "Lower it, or set launch.device to cpu."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.cuda.init()
    return device


def serve(kind: type[J], work: Callable[[J, World], None]) -> NoReturn:
    """A worker's `main`. It leaves at once, as an orderly shut-down can hang on a peer that has died."""
    folder, status = JobFolder(Path(sys.argv[-1])), 1
    try:
        job = kind.read(folder.job_file)
        world = World.join(folder, job.launch)
        work(job, world)
        world.barrier()
        status = 0
    except Exception as error:  # noqa: BLE001
        folder.record(describe(error, int(os.environ.get("RANK", 0))))
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def describe(error: Exception, rank: int) -> Failure:
    failure = Failure(rank=rank, time=time.time(), cause="run", message=str(error))
    if isinstance(error, InputError):
        failure.cause = "input"
    elif isinstance(error, TransientError):
        failure.cause = "passing"
    elif not isinstance(error, RunError):
        failure.message = f"Worker {rank} failed: {type(error).__name__}: {error}"
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and LOST_PEER.search(str(error))):
            failure.cause = "peer"
        elif isinstance(error, OSError):
            failure.cause = "passing"
    return failure
