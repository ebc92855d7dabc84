"""A request that a process end in good order."""

import signal
from typing import Self


class StopRequest:
    """A plain flag. A `threading.Event` takes a lock, on which a handler deadlocks if a second signal interrupts it."""

    def __init__(self) -> None:
        self.made = False

    def listen(self) -> Self:
        signal.signal(signal.SIGTERM, self.make)
        return self

    def make(self, *_: object) -> None:
        self.made = True
