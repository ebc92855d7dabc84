"""The dataset spec, `name[train:N,test:M]|other`, and the rows that it selects for each split."""

import math
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import NamedTuple

from tuneloop.cache.digests import digest
from tuneloop.config.schema import DataParams
from tuneloop.data import sources
from tuneloop.data.formats import Shard
from tuneloop.data.hub_datasets import HubDataset
from tuneloop.data.sources import Found
from tuneloop.data.text import RawRow
from tuneloop.errors import ParamsError, suggest
from tuneloop.project import Project

SPLITS = ("test", "validation", "train")
"""In the order in which they take rows from a single split."""
PLACES_SAMPLED = 8
OPTIONS = re.compile(r"(?P<location>.+?)\s*\[(?P<options>\s*\w+\s*:[^\[\]]*)\]")


class Term(NamedTuple):
    location: str
    counts: dict[str, int]
    subset: str | None = None

    def __str__(self) -> str:
        options = ",".join(f"{key}:{value}" for key, value in {"name": self.subset, **self.counts}.items() if value)
        return f"{self.location}[{options}]" if options else self.location


def parse(project: Project, split: str, text: str) -> list[Term]:
    if os.path.exists(project.path(text)):  # noqa: PTH110 (a spec may be too long for a name)
        return [Term(text, {})]
    return [_term(split, part.strip()) for part in text.split("|")]


def _term(split: str, text: str) -> Term:
    if not text:
        raise ParamsError(f"data.{split}: a `|` has no source on one side.")
    if not (parts := OPTIONS.fullmatch(text)):
        return Term(text, {})
    given: dict[str, str] = {}
    valid = [*(SPLITS if split == "train" else [split]), "name"]
    for option in parts["options"].split(","):
        key, _, value = (half.strip() for half in option.partition(":"))
        if key.isdigit():
            raise ParamsError(f"data.{split}: a comma separates options in {text}. Write a count as 10_000.")
        if key not in valid or key in given:
            mend = "It is there twice." if key in given else suggest(key, valid)
            raise ParamsError(f"data.{split}: {key!r} has no place in {text}. {mend}")
        if not re.fullmatch(r".+" if key == "name" else r"[1-9](_?[0-9]){0,17}", value):
            raise ParamsError(f"data.{split}: {option.strip()!r} needs a value, as in [name:en,train:10_000,test:100].")
        given[key] = value
    subset = given.pop("name", None)
    return Term(parts["location"], {key: int(value) for key, value in given.items()}, subset)


class Span(NamedTuple):
    found: Found
    start: int
    stop: int | None


@dataclass(frozen=True)
class Part:
    """One term's rows for one split."""

    found: Found
    split: str
    counts: dict[str, int]
    others: dict[str, Found]
    """Splits that the same dataset may have beside this one."""

    @property
    def digest(self) -> str:
        others = {split: other.digest for split, other in self.others.items()}
        return digest([self.found.digest, self.split, self.counts, others]) if self.counts else self.found.digest

    def span(self) -> Span:
        """A count is taken from the split of its name where there is one, and else from the start of the rows."""
        own = {
            split: other for split, other in self.others.items() if not isinstance(other, HubDataset) or other.exists()
        }
        count = self.counts.get(self.split)
        if self.split in own:
            return Span(own[self.split], 0, count)
        start = sum(self.counts.get(split, 0) for split in takewhile(self.split.__ne__, SPLITS) if split not in own)
        return Span(self.found, start, count and start + count)

    def rows(self, streaming: bool) -> Iterator[RawRow]:
        """Only the first rows of a stream are read here, so they come from all over it."""
        found, start, stop = self.span()
        if streaming and not (start or stop):
            shards = found.shards()
            size = math.ceil(len(shards) / PLACES_SAMPLED)
            return _in_turns([_end_to_end(shards[at : at + size]) for at in range(0, len(shards), size)])
        return islice(_end_to_end(found.shards()) if streaming or stop else found.rows(), start, stop)


def _end_to_end(shards: Sequence[Shard]) -> Iterator[RawRow]:
    return (row for shard in shards for row in shard())


def _in_turns(lanes: Sequence[Iterator[RawRow]]) -> Iterator[RawRow]:
    waiting = deque(lanes)
    while waiting:
        if row := next(lane := waiting.popleft(), None):
            yield row
            waiting.append(lane)


@dataclass(frozen=True)
class Source:
    """All the rows that are named for one split."""

    name: str
    parts: list[Part]
    streaming: bool

    @property
    def digest(self) -> str:
        return self.parts[0].digest if len(self.parts) == 1 else digest([part.digest for part in self.parts])

    @property
    def is_counted(self) -> bool:
        return all(part.split in part.counts for part in self.parts)

    def rows(self) -> Iterator[RawRow]:
        if self.streaming and not (self.is_counted and self.parts[0].split != "train"):
            return _in_turns([part.rows(streaming=True) for part in self.parts])
        return (row for part in self.parts for row in part.rows(self.streaming))


def resolve(project: Project, data: DataParams, documents: str | None) -> dict[str, Source]:
    """The source of each split that has one. `documents` is as for `reader_for`."""
    resolved: dict[str, Source] = {}
    for origin, text in data.sources.items():
        for term in parse(project, origin, text):
            for split, part in _parts(project, data, origin, term, documents).items():
                if split != origin and split in data.sources:
                    raise ParamsError(f"data.train has a count for {split}, and data.{split} is set too. Keep one.")
                resolved.setdefault(split, Source(text, [], data.streaming)).parts.append(part)
    return resolved


def _parts(project: Project, data: DataParams, origin: str, term: Term, documents: str | None) -> dict[str, Part]:
    data = data.but(subset=term.subset or data.subset)
    found = sources.find(project, data, origin, term.location, documents)
    if term.subset and not isinstance(found, HubDataset):
        raise ParamsError(
            f"data.{origin}: `name:` picks a Hub dataset's configuration, and {term.location} is not one."
        )
    others: dict[str, Found] = {}
    for split in term.counts.keys() - {origin}:
        name = getattr(data.splits, split)
        if isinstance(found, HubDataset) and name != found.split:
            others[split] = replace(found, split=name)
        elif name != data.splits.train and name in sources.saved_splits(project, term.location):
            others[split] = sources.find(project, data, split, term.location, documents)
    return {split: Part(found, split, term.counts, others) for split in dict.fromkeys([origin, *term.counts])}
