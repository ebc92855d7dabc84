"""The files of a prepared data set: token ids for training, and raw rows for testing."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tuneloop.data.rows import Example, Row

SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())}, {"format": "1"})
ROWS_IN_A_BATCH = 1000


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    """An Arrow stream, which `datasets.Dataset.from_file` also opens."""
    stream = iter(examples)
    with pa.ipc.new_stream(str(path), SCHEMA) as writer:
        while batch := list(islice(stream, ROWS_IN_A_BATCH)):
            writer.write(pa.record_batch([[e.input_ids for e in batch], [e.labels for e in batch]], SCHEMA))


class Examples:
    """Read from a memory map, so that workers on one machine share one copy."""

    def __init__(self, path: Path) -> None:
        table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
        self.input_ids, self.labels = table["input_ids"], table["labels"]

    def __len__(self) -> int:
        return len(self.input_ids)

    def take(self, rows: Iterable[int]) -> list[Example]:
        return [Example(self.input_ids[row].as_py(), self.labels[row].as_py()) for row in rows]


def write_rows(path: Path, rows: Sequence[Row], vocabulary: str) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            tokens = row.tokens and {**asdict(row.tokens), "vocabulary": vocabulary}
            fields = {"format": 1, "inputs": row.inputs, "references": row.references, "tokens": tokens}
            file.write(json.dumps(fields, ensure_ascii=False) + "\n")


def read_rows(path: Path, vocabulary: str) -> Iterator[Row]:
    """Rows that arrived tokenised keep their ids only for a reader with the same vocabulary."""
    with path.open(encoding="utf-8", newline="\n") as file:
        for fields in map(json.loads, file):
            tokens = fields["tokens"]
            same = tokens and tokens.pop("vocabulary") == vocabulary
            yield Row(fields["inputs"], fields["references"], Example(**tokens) if same else None)
