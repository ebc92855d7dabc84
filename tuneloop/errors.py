"""The errors that tuneloop expects. Each message names the cause and the mend."""

import difflib
from collections.abc import Iterable

__all__ = ["DataError", "InputError", "ParamsError", "RunError", "TransientError", "TuneloopError"]


class TuneloopError(Exception):
    """Base of every expected error."""

    exit_code = 1


class InputError(TuneloopError):
    """Something that the user gave is wrong. Trying again cannot help."""

    exit_code = 2


class ParamsError(InputError):
    """A bad key or value in params.yaml, or in an override."""


class DataError(InputError):
    """Data that is missing, unreadable or unusable."""


class NoSuchVersion(InputError):
    """The registry has no such version or alias of the model `name`."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class RunError(TuneloopError):
    """Work failed, and would fail the same way again."""


class TransientError(RunError):
    """Work failed for a reason that may pass, such as a killed worker or a dropped connection."""


class Stopped(TransientError):
    """Workers were asked to stop, and have saved a checkpoint."""


class OutOfMemory(RunError):
    """A worker ran out of memory. Stages answer this themselves, with smaller micro-batches."""


def suggest(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest of `valid`, or all of them when none is near."""
    options = {option.lower(): option for option in valid}
    if nearest := difflib.get_close_matches(str(word).lower(), options, n=1, cutoff=0.6):
        return f"Did you mean {options[nearest[0]]!r}?"
    return f"Choose from: {', '.join(options.values())}." if options else "There are none to choose from."
