"""Sorts rows into train, validation and test, and accounts for each one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tuneloop.config.schema import DataParams
from tuneloop.data.columns import TOKENIZED, Columns
from tuneloop.data.example import Example, require_embedded
from tuneloop.data.report import DataReport, SourceReport, SplitReport
from tuneloop.data.rows import Row, UnusableRow, text_of
from tuneloop.data.selection import Source
from tuneloop.data.shares import Shares
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError, suggest
from tuneloop.recipes.base import Recipe
from tuneloop.recipes.encoders import Encoder

MOST_SLICES = 100


class Splitter:
    """Consume `train()` first. It streams the training rows, and collects the held-out ones on its way."""

    def __init__(
        self,
        recipe: Recipe,
        data: DataParams,
        sources: Mapping[str, Source],
        columns: Mapping[str, Columns],
        encoder: Encoder,
        embeddings: int,
    ) -> None:
        self.embeddings, self.shares = embeddings, Shares.of(data, sources)
        self.recipe, self.data, self.sources, self.encoder = recipe, data, sources, encoder
        self.read = {s: SourceReport(digest=source.digest, columns=columns[s]) for s, source in sources.items()}
        self.kept = {split: SplitReport() for split in ("train", "validation", "test")}
        self.kept |= {"regression": SplitReport()} if "regression" in sources else {}
        self.keys: dict[str, set[int]] = {split: set() for split in self.kept}
        self.held_out: dict[str, list[tuple[Row, Example]]] = {"validation": [], "test": []}
        self.slices: set[str] = set()
        self.seen: set[bytes] = set()
        self.dropped: Counter[str] = Counter()

    def train(self) -> Iterator[Example]:
        for origin in ("regression", "test", "validation", "train"):
            if origin in self.sources:
                for split, row, example in self._admitted(origin):
                    if split == "train":
                        yield self._count(split, example)
                    else:
                        self.held_out[split].append((row, example))

    def validation(self) -> list[Example]:
        rows = self._by_key("validation")
        self.dropped["over_validation_limit"] += len(rows[self.data.validation_limit :])
        return [self._count("validation", example) for _, example in rows[: self.data.validation_limit]]

    def test(self) -> list[Row]:
        rows = self._by_key("test")
        for row, example in rows:
            self._count("regression" if row.regression else "test", example)
        return [row for row, _ in rows]

    @property
    def trained_on(self) -> set[int]:
        return self.keys["train"]

    def report(self) -> DataReport:
        return DataReport(
            rows_read=sum(source.rows for source in self.read.values()),
            dropped=dict(sorted((+self.dropped).items())),
            truncated=sum(split.truncated for split in self.kept.values()),
            sources=self.read,
            splits=self.kept,
            template=self.encoder.prompter.spec.template,
        )

    def _admitted(self, origin: str) -> Iterator[tuple[str, Row, Example]]:
        source = self.read[origin]
        for raw in self.sources[origin].rows():
            source.rows += 1
            try:
                tokenized = source.columns == TOKENIZED
                row = self.encoder.decode(raw) if tokenized else self.recipe.parse(raw, source.columns, self.data)
                row = self.recipe.shape(row, source.columns, self.encoder.prompter, self.data)
                split = self.shares.split_of(row.key) if origin == "train" else origin
                if split == "regression":
                    split, row = "test", replace(row, regression=True)
                elif split == "test" and self.data.slice_by:
                    row = replace(row, slice=self._slice(raw, self.data.slice_by))
                yield split, row, self._admit(split, row)
            except UnusableRow as reason:
                self.dropped[str(reason)] += 1
            except ValueError as error:
                raise DataError(f"{raw.place}: {error}") from error

    def _slice(self, raw: RawRow, column: str) -> str:
        if column not in raw.cells:
            raise DataError(f"data.slice_by: {raw.place} has no column {column!r}. {suggest(column, raw.cells)}")
        self.slices.add(value := text_of(raw, {"slice": column}, "slice").strip() or "(blank)")
        if len(self.slices) > MOST_SLICES:
            raise DataError(f"data.slice_by: {column!r} has over {MOST_SLICES} values. Name a column of categories.")
        return value

    def _admit(self, split: str, row: Row) -> Example:
        # A key below the test fraction belongs to the test set, even before a row with that key has arrived.
        if split != "test" and (row.key in self.keys["test"] or self.shares.split_of(row.key) == "test"):
            raise UnusableRow("in_test")
        if split == "train" and row.key in self.keys["validation"]:
            raise UnusableRow("in_validation")
        if (identity := row.identity) in self.seen:
            raise UnusableRow("duplicate")
        self.seen.add(identity)
        self.keys[split].add(row.key)
        example = self.encoder.encode(row)
        if split == "test" and not self.encoder.can_answer(row):
            raise UnusableRow("too_long")
        for side in example.sides:
            require_embedded(side.input_ids + side.labels, self.embeddings)
        return example

    def _by_key(self, split: str) -> list[tuple[Row, Example]]:
        return sorted(self.held_out[split], key=lambda pair: (pair[0].key, pair[0].identity))

    def _count(self, split: str, example: Example) -> Example:
        counts = self.kept[split]
        counts.rows += 1
        counts.truncated += example.truncated
        counts.tokens += self.encoder.length(example)
        return example
