"""Checkpoints that appear whole or not at all."""

import shutil
from pathlib import Path

from tuneloop.errors import TransientError
from tuneloop.files import files_under, flush, remove
from tuneloop.launch.events import Notice
from tuneloop.launch.world import World
from tuneloop.records import Record
from tuneloop.training.feeds import Feed
from tuneloop.training.job import History
from tuneloop.training.strategies.base import Strategy

MANIFEST = "checkpoint.json"


class Checkpoint(Record):
    history: History
    sizes: dict[str, int]


class Checkpoints:
    def __init__(self, folder: Path, keep: int, world: World, strategy: Strategy, feed: Feed) -> None:
        self.folder, self.keep, self.world, self.strategy, self.feed = folder, keep, world, strategy, feed

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def save(self, history: History) -> None:
        draft = self.folder / "draft"
        if self.world.leads:
            remove(draft)
            draft.mkdir(parents=True)
        self.world.barrier()
        try:
            self.strategy.save(draft)
            self.feed.save(draft)
        except (OSError, RuntimeError) as error:
            # torch's writer hides the system's error behind one of its own.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError) and "inline_container" not in str(error):
                raise
            shutil.rmtree(draft, ignore_errors=True)
            raise TransientError(
                f"The checkpoint of step {history.step} could not be written ({cause or error}). "
                f"Earlier ones are whole. Free some space for {self.folder}, and run again."
            ) from error
        self.world.barrier()
        if self.world.leads:
            Checkpoint(history=history, sizes=_sizes(draft)).write(draft / MANIFEST)
            flush(draft)
            remove(self.path(history.step))
            draft.rename(self.path(history.step))
            best = history.best and self.path(history.best.step)
            # Any from a later step is a damaged one, which the resume passed over.
            latest = [path for path in self._saved() if path <= self.path(history.step)][-self.keep :]
            for old in set(self._saved()) - {best, *latest}:
                remove(old)

    def resume(self) -> History:
        """Restore the latest whole checkpoint, if there is one, and return how the run got there."""
        for path in reversed(self._saved()):
            if history := _whole(path):
                self.strategy.restore(path)
                self.feed.restore(path)
                self.world.emit(Notice(text=f"Resuming after step {history.step}."))
                return history
            self.world.emit(Notice(text=f"The checkpoint {path} is damaged, and is passed over.", warning=True))
        return History()

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))


def _sizes(folder: Path) -> dict[str, int]:
    files = (file for file in files_under(folder) if file.name != MANIFEST)
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def _whole(folder: Path) -> History | None:
    try:
        checkpoint = Checkpoint.read(folder / MANIFEST)
    except (FileNotFoundError, ValueError):
        return None
    return checkpoint.history if checkpoint.sizes.items() <= _sizes(folder).items() else None
