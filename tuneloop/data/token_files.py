"""The files of token ids that training reads."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pyarrow as pa

from tuneloop.data.example import Example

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
