"""Finds what `data.train`, `data.validation` and `data.test` name, and hashes it without parsing it."""

import glob
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tuneloop import hub
from tuneloop.cache.digests import Checksums, digest
from tuneloop.config.schema import DataParams
from tuneloop.data.formats import READERS, read_dataset, reader_for
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError, suggest
from tuneloop.files import files_under
from tuneloop.project import Project

log = logging.getLogger(__name__)

SAVED_DATASET, SAVED_SPLITS = "state.json", "dataset_dict.json"
UNREAD_SUFFIXES = {".txt", ".gz", ".zst", ".zip", ".xlsx", ".xls", ".arrow"}


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """Changes when the contents do, and only then."""

    def rows(self) -> Iterator[RawRow]: ...


@dataclass(frozen=True)
class Files:
    name: str
    digest: str
    files: dict[str, Path]

    def rows(self) -> Iterator[RawRow]:
        for name, path in self.files.items():
            reader = reader_for(path)
            assert reader
            yield from reader(path, name)


@dataclass(frozen=True)
class SavedDataset:
    name: str
    digest: str
    folder: Path

    def rows(self) -> Iterator[RawRow]:
        import datasets

        try:
            dataset = datasets.load_from_disk(str(self.folder))
        except (OSError, ValueError) as error:
            raise DataError(f"{self.name}: not a whole `save_to_disk` folder: {error}") from error
        return read_dataset(dataset.with_format(None), self.name)


@dataclass(frozen=True)
class HubDataset:
    name: str
    commit: str
    subset: str | None
    split: str

    @property
    def digest(self) -> str:
        return digest([self.commit, self.subset, self.split])

    def rows(self) -> Iterator[RawRow]:
        import datasets

        try:
            dataset = datasets.load_dataset(self.name, self.subset, split=self.split, revision=self.commit)
        except (ValueError, FileNotFoundError) as error:
            raise DataError(f"{self.name}: {error} Check data.subset and data.splits.") from error
        return read_dataset(dataset, self.name)


def is_glob(project: Project, text: str) -> bool:
    return glob.has_magic(text) and not project.path(text).exists()


def matches(project: Project, pattern: str) -> list[Path]:
    found = glob.glob(os.path.expanduser(pattern), root_dir=project.root, recursive=True)  # noqa: PTH111, PTH207
    files = {file for match in found for file in _visible_files(project.root / match)}
    # A broad pattern must not feed a run's own outputs back in.
    outputs = project.root / "artifacts"
    return sorted(f for f in files if not f.is_relative_to(outputs) or project.path(pattern).is_relative_to(outputs))


def is_hub_dataset(project: Project, text: str) -> bool:
    """`owner/name` means the Hub, unless it looks like a path in this project."""
    return (
        hub.REPO_ID.fullmatch(text) is not None
        and "/" in text
        and Path(text).suffix.lower() not in READERS.keys() | UNREAD_SUFFIXES
        and not project.path(text.split("/")[0]).exists()
    )


def resolve(project: Project, data: DataParams) -> dict[str, Source]:
    """The source of each split that has one."""
    return {split: _resolve(project, data, split, text) for split, text in data.sources.items()}


def check_readable(project: Project, key: str, text: str) -> None:
    """Raise unless a local source is there, and of a kind that can be read."""
    if not any((project.path(text) / marker).is_file() for marker in (SAVED_DATASET, SAVED_SPLITS)):
        _data_files(project, key, text)


def _resolve(project: Project, data: DataParams, split: str, text: str) -> Source:
    key, path, split_name = f"data.{split}", project.path(text), getattr(data.splits, split)
    if is_hub_dataset(project, text):
        return HubDataset(text, hub.dataset_commit(key, text, data.revision), data.subset, split_name)
    checksums = Checksums(project.state)
    if (path / SAVED_SPLITS).is_file():
        splits = json.loads((path / SAVED_SPLITS).read_bytes())["splits"]
        if split_name not in splits:
            raise DataError(f"data.splits.{split}: {text} has no {split_name!r}. {suggest(split_name, splits)}")
        path = path / split_name
    if (path / SAVED_DATASET).is_file():
        # `Dataset.map` leaves cache files beside a saved dataset, and they are no part of it.
        parts = [file for file in files_under(path) if not file.name.startswith("cache-")]
        return SavedDataset(text, digest(checksums.of(parts)), path)
    files = _data_files(project, key, text)
    contents = [(file.suffix.lower(), sha) for file, sha in zip(files, checksums.of(files), strict=True)]
    return Files(text, digest(contents), {_shown(project, file): file for file in files})


def _data_files(project: Project, key: str, text: str) -> list[Path]:
    path, formats = project.path(text), ", ".join(READERS)
    if is_glob(project, text):
        found = matches(project, text)
    elif path.exists():
        found = _visible_files(path)
    else:
        raise DataError(
            f"{key}: {text} does not exist. Correct the path; or, if DVC keeps this data, run `dvc pull`, "
            "or `dvc repro` where a stage makes it."
        )
    files = [file for file in found if reader_for(file)]
    if not files:
        raise DataError(f"{key}: {text} is not, and does not hold, a file that tuneloop reads ({formats}).")
    for file in sorted(set(found) - set(files)):
        if file.suffix != ".dvc":
            log.warning("%s is left out of %s: it is none of %s.", _shown(project, file), key, formats)
    return files


def _visible_files(path: Path) -> list[Path]:
    files = files_under(path)
    return [file for file in files if not any(part[0] == "." for part in file.relative_to(path).parts)]


def _shown(project: Project, file: Path) -> str:
    return str(file.relative_to(project.root) if file.is_relative_to(project.root) else file)
