"""Sorts documents into train, validation and test, cuts them into blocks, and accounts for each one."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from tuneloop.config.schema import DataParams
from tuneloop.data.blocks import Blocking, Document, HeldOut, StreamPlan, documents, next_chunk
from tuneloop.data.columns import Columns
from tuneloop.data.example import Example
from tuneloop.data.report import DataReport, SourceReport, SplitReport
from tuneloop.data.rows import Row
from tuneloop.data.selection import Source
from tuneloop.data.shares import Shares
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError
from tuneloop.runtime import Prompter


@dataclass
class Shelf:
    """The documents of a held-out split, end to end."""

    room: float
    """In tokens."""
    ids: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.ids) >= self.room

    def add(self, key: int, ids: list[int]) -> None:
        self.starts.append(len(self.ids))
        self.keys.append(key)
        self.ids += ids

    def blocks(self, length: int) -> Iterator[tuple[list[int], list[int]]]:
        """Each block, a last partial one too, and the keys of its documents."""
        for start in range(0, int(min(len(self.ids) - 1, self.room)), length):
            first, last = (bisect_right(self.starts, at) for at in (start, start + length - 1))
            yield self.ids[start : start + length], self.keys[first - 1 : last]


class Corpus:
    """Consume `train()` first. It collects the held-out documents on its way."""

    def __init__(
        self,
        data: DataParams,
        sources: Mapping[str, Source],
        columns: Mapping[str, Columns],
        prompter: Prompter,
        blocking: Blocking,
    ) -> None:
        self.data, self.sources, self.prompter, self.blocking = data, sources, prompter, blocking
        self.read = {s: SourceReport(digest=source.digest, columns=columns[s]) for s, source in sources.items()}
        self.kept = {split: SplitReport(blocks=0) for split in ("train", "validation", "test")}
        self.kept |= {"regression": SplitReport()} if "regression" in sources else {}
        self.held_out = HeldOut(shares=Shares.of(data, sources))
        limits = {"validation": data.validation_limit, "test": data.test_limit if data.streaming else math.inf}
        limits |= {split: math.inf for split in limits if split in sources and sources[split].is_counted}
        limits |= {"regression": math.inf} if "regression" in sources else {}
        self.shelves = {split: Shelf(limit * blocking.length) for split, limit in limits.items()}
        self.trained_on: list[int] = []
        self.dropped: Counter[str] = Counter()
        self.tail_tokens = 0

    def train(self) -> Iterator[Example]:
        """None of a stream, which is read only until it has given a block, and filled the other splits."""
        for origin in ("regression", "test", "validation"):
            for document in self._documents(origin) if origin in self.sources else ():
                self._hold(origin, document)
                if self.data.streaming and self.shelves[origin].is_full:
                    break
        if self.data.streaming:
            self._look_ahead()
        else:
            yield from self._blocks()

    def _blocks(self) -> Iterator[Example]:
        counts, stream, carried = self.kept["train"], self._for_training(), list[int]()
        while chunk := next_chunk(stream):
            rows = self.blocking.tokenize(self.prompter.tokenizer, chunk)
            counts.rows, counts.tokens = counts.rows + len(chunk), counts.tokens + sum(map(len, rows))
            self.trained_on += (document.key for document in chunk)
            blocks, carried = self.blocking.cut(carried, rows)
            yield from self._counted("train", blocks)
        self._require_a_block(counts.tokens)
        yield from self._counted("train", tail := self.blocking.tail(carried))
        self.tail_tokens = 0 if tail else len(carried)

    def _look_ahead(self) -> None:
        wanted, tokens = [self.shelves[split] for split, share in self.held_out.shares._asdict().items() if share], 0
        for document in self._for_training():
            self.kept["train"].rows += 1
            if tokens < self.blocking.length:
                tokens += len(self.blocking.tokenize(self.prompter.tokenizer, [document])[0])
            elif all(shelf.is_full for shelf in wanted):
                break
        self._require_a_block(tokens)

    def validation(self) -> list[Example]:
        return self._counted("validation", [ids for ids, _ in self.shelves["validation"].blocks(self.blocking.length)])

    def test(self) -> list[Row]:
        rows = []
        for split in sorted(self.shelves.keys() - {"validation"}):
            self.kept[split].blocks = len(blocks := list(self.shelves[split].blocks(self.blocking.length)))
            rows += [
                Row({"text": self._text(ids)}, [], Example(ids, []), documents=keys, regression=split == "regression")
                for ids, keys in blocks
            ]
        return sorted(rows, key=lambda row: row.key)

    def report(self) -> DataReport:
        return DataReport(
            rows_read=sum(source.rows for source in self.read.values()),
            dropped=dict(sorted(self.dropped.items())),
            truncated=0,
            sources=self.read,
            splits=self.kept,
            template=self.prompter.spec.template,
            streamed=self.data.streaming,
            tail_tokens=self.tail_tokens,
        )

    def stream_plan(self) -> StreamPlan:
        return StreamPlan(
            source=self.sources["train"].digest,
            column=self.read["train"].columns["text"],
            documents=self.data.documents,
            blocking=self.blocking,
            held_out=self.held_out,
            shuffle_buffer=self.data.shuffle_buffer,
        )

    def _documents(self, origin: str) -> Iterator[Document]:
        def rows() -> Iterator[RawRow]:
            for raw in self.sources[origin].rows():
                self.read[origin].rows += 1
                yield raw

        return documents(rows(), self.read[origin].columns["text"], self.dropped)

    def _for_training(self) -> Iterator[Document]:
        for document in self._documents("train"):
            if (split := self.held_out.split_of(document.key)) == "train":
                yield document
            elif split in self.sources or document.key in self.held_out.test:
                self.dropped[f"in_{split}"] += 1
            else:
                self._hold(split, document)

    def _hold(self, split: str, document: Document) -> None:
        if split == "validation" and self.held_out.split_of(document.key) == "test":
            self.dropped["in_test"] += 1
        elif self.shelves[split].is_full:
            self.dropped[f"over_{split}_limit"] += 1
        else:
            [ids] = self.blocking.tokenize(self.prompter.tokenizer, [document])
            self.shelves[split].add(document.key, ids)
            self.kept[split].rows += 1
            self.kept[split].tokens += len(ids)
            if split in self.sources:
                (self.held_out.validation if split == "validation" else self.held_out.test).add(document.key)

    def _counted(self, split: str, blocks: list[list[int]]) -> list[Example]:
        self.kept[split].blocks = (self.kept[split].blocks or 0) + len(blocks)
        return [Example(ids, ids) for ids in blocks]

    def _text(self, ids: list[int]) -> str:
        """What a model with another tokenizer is scored on. A blank line stands for the end of a document."""
        runs = groupby(ids, lambda token: token == self.blocking.eos)
        return "".join("\n\n" if ends else self.prompter.decode(list(run)) for ends, run in runs)

    def _require_a_block(self, tokens: int) -> None:
        if tokens < self.blocking.length:
            held_out = sum(self.kept[split].rows for split in self.shelves)
            raise DataError(
                f"{self.data.train}: the corpus is shorter than one block. It has {tokens:,} tokens to train on"
                f"{f', after {held_out:,} documents were held out' * bool(held_out)}, and a block has "
                f"{self.blocking.length:,}. Add text, or lower data.max_length."
            )
