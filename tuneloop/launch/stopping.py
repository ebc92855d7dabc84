"""A request that a process end in good order."""

import signal


class StopRequest:
    """A plain flag. A `threading.Event` takes a lock, on which a handler deadlocks if a second signal interrupts it."""

    def __init__(self) -> None:
        self.made = False

    def listen(self, *signals: signal.Signals) -> None:
        for number in signals:
            signal.signal(number, self.make)

    def make(self, *_: object) -> None:
        self.made = True
