"""Workers on this machine."""

import fcntl
import os
import sys

import psutil

from tuneloop.launch.backend import Backend
from tuneloop.launch.tether import Tethered

# Freed tensors stay with the process, so the next step does not pay the kernel to map and zero them again.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class LocalBackend(Backend):
    def start(self) -> None:
        # The tether inherits this lock, so an attempt waits for the workers of a killed one to finish saving.
        with (self.folder.path.parent / "workers.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.workers = Tethered(self.command(), self.environment(), self.folder.log_file, [lock.fileno()])

    def wait(self, seconds: float) -> int | None:
        return self.workers.wait(seconds)

    def stop(self) -> None:
        self.workers.stop()

    def command(self) -> list[str]:
        worker = ["-m", self.job.module, str(self.folder.path)]
        processes = self.job.launch.processes
        if processes == 1 and not self.job.always_distributed:
            return [sys.executable, *worker]
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous, *worker]

    def environment(self) -> dict[str, str]:
        launch = self.job.launch
        share = str(max(1, _cores() // launch.processes))
        defaults = {
            **ALLOCATOR,
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "OMP_NUM_THREADS": share,
        }
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        if launch.threads:
            environment["OMP_NUM_THREADS"] = str(launch.threads)
        if launch.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return environment


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return allowed if allowed <= 4 else min(allowed, psutil.cpu_count(logical=False) or allowed)
