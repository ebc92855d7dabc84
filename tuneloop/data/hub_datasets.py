"""A split of a Hub dataset at one commit: whole, or file by file."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import IO, Literal

from tuneloop import hub
from tuneloop.cache.digests import digest
from tuneloop.data.formats import Shard, read_dataset, reader_for
from tuneloop.data.remote import open_ranged, patiently
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError, suggest


@dataclass(frozen=True)
class HubFile:
    dataset: str
    commit: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.path}"

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        size = patiently(partial(hub.size_of, self.dataset, self.commit, self.path))
        return open_ranged(self.name, size, partial(hub.read_range, self.dataset, self.commit, self.path))


@dataclass(frozen=True)
class HubDataset:
    name: str
    commit: str
    subset: str | None
    split: str
    documents: str | None = None

    @property
    def digest(self) -> str:
        return digest([self.commit, self.subset, self.split])

    def exists(self) -> bool:
        return self.split in _paths(self.name, self.commit, self.subset)

    def rows(self) -> Iterator[RawRow]:
        """Through the cache of `datasets`, which reads more formats and keeps what it downloads."""
        import datasets

        if self.documents and any(
            ".txt" in path for path in _paths(self.name, self.commit, self.subset).get(self.split, ())
        ):
            # It would take each line for a document, and drop its line end.
            return (row for shard in self.shards() for row in shard())
        try:
            dataset = datasets.load_dataset(self.name, self.subset, split=self.split, revision=self.commit)
        except (ValueError, FileNotFoundError) as error:
            raise DataError(f"{self.name}: {error} Check data.subset and data.splits.") from error
        return read_dataset(dataset, dataset.features, self.name)

    def shards(self) -> list[Shard]:
        paths = _paths(self.name, self.commit, self.subset)
        if self.split not in paths:
            raise DataError(f"data.splits: {self.name} has no {self.split!r}. {suggest(self.split, paths)}")
        return [partial(self._read, HubFile(self.name, self.commit, path)) for path in paths[self.split]]

    def _read(self, file: HubFile) -> Iterator[RawRow]:
        if not (reader := reader_for(file, self.documents)):
            raise DataError(f"{file.name} is in no format that tuneloop can stream. Read the dataset whole.")
        return reader(file, file.name)


@cache
def _paths(name: str, commit: str, subset: str | None) -> dict[str, list[str]]:
    """The files of each split, as the dataset's card or their names assign them."""
    import datasets

    def ask() -> dict[str, list[str]]:
        try:
            with hub.asking(DataError(f"{name} cannot be listed.")):
                files = datasets.load_dataset_builder(name, subset, revision=commit).config.data_files
        except (ValueError, RuntimeError) as error:
            raise DataError(f"{name}: {error} Check data.subset.") from error
        return {str(split): [url.partition(f"@{commit}/")[2] for url in urls] for split, urls in files.items()}

    return patiently(ask)
