"""A reader for each file format.

JSON and CSV are parsed here rather than by `datasets`, whose readers guess types: they turn the answer
`007` into 7, `NA` into a gap and `"2020-01-01"` into a timestamp, and cannot name a bad line.
"""

import csv
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from tuneloop.data.conll import looks_like_conll, read_conll
from tuneloop.data.prose import read_prose
from tuneloop.data.text import File, RawRow, beginning, format_of, open_text
from tuneloop.errors import DataError

DELIMITERS = ",;\t|"
JSON_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def read_json(file: File, name: str) -> Iterator[RawRow]:
    """An array of objects, or one object a line, whatever the extension says."""
    with open_text(file, name) as text:
        first_line, lines = _first_line(text)
        if first_line.lstrip().startswith("["):
            for number, value in enumerate(_parse_json("".join(lines), name, 0), 1):
                yield _object(f"{name}, row {number}", value)
        else:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _object(f"{name}:{number}", _parse_json(line.rstrip(), name, number - 1))


def _first_line(text: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the lines from the start."""
    seen = []
    for line in text:
        seen.append(line)
        if line.strip():
            break
    return "".join(seen[-1:]), chain(seen, text)


def _parse_json(text: str, name: str, lines_before: int) -> Any:
    try:
        # Decimals keep their spelling: 1.50 is an answer, not a number. pandas writes NaN for a gap.
        return json.loads(text, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word)
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name}:{lines_before + error.lineno}: not valid JSON at column {error.colno}: {error.msg}. "
            "The file must be one array of objects, or one object a line."
        ) from error
    except (RecursionError, ValueError) as error:
        raise DataError(f"{name}:{lines_before + 1}: this JSON is too deep or too large: {error}.") from error


def _object(place: str, value: Any) -> RawRow:
    if not isinstance(value, dict):
        raise DataError(f"{place}: expected an object with named fields, not {type(value).__name__}.")
    return RawRow(place, value)


def read_csv(file: File, name: str) -> Iterator[RawRow]:
    csv.field_size_limit(sys.maxsize)
    with open_text(file, name, newline="") as text:
        first_line, lines = _first_line(text)
        delimiter = max(DELIMITERS, key=first_line.count)
        # A space after each separator of the header belongs to the separator.
        spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        line = 1
        try:
            for cells in reader:
                place, line = f"{name}:{line}", reader.line_num + 1
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = _header(place, cells)
                elif any(cells[len(header) :]):
                    raise DataError(
                        f"{place}: {len(cells)} cells under a header of {len(header)}. The first line must "
                        "name the columns, and a cell that holds the separator must be quoted."
                    )
                else:
                    yield RawRow(place, dict(zip(header, cells, strict=False)))
        except csv.Error as error:
            raise DataError(f"{name}:{line}: not valid CSV: {error}. Check this row's quotes.") from error


def _header(place: str, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{place}: the column {repeated[0]!r} appears twice. Rename one.")
    return names


def read_parquet(file: File, name: str) -> Iterator[RawRow]:
    import datasets
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            rows = (row for batch in table.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            labelled = b"huggingface" in (table.schema_arrow.metadata or {})
            yield from read_dataset(
                rows, datasets.Features.from_arrow_schema(table.schema_arrow) if labelled else {}, name
            )
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{name}: not a whole Parquet file: {error}") from error


def read_dataset(dataset: Iterable[dict[str, Any]], features: Any, name: str) -> Iterator[RawRow]:
    """A class label is read as its name."""
    labels = {column: getattr(kind, "feature", kind) for column, kind in features.items()}
    names = {column: dict(enumerate(kind.names)) for column, kind in labels.items() if hasattr(kind, "names")}
    for number, cells in enumerate(dataset, 1):
        for column, named in names.items():
            cell = cells[column]
            cells[column] = [named.get(label) for label in cell] if isinstance(cell, list) else named.get(cell)
        yield RawRow(f"{name}, row {number}", cells)


Shard = Callable[[], Iterator[RawRow]]
"""Reads one file of a source, from its start."""
Reader = Callable[[File, str], Iterator[RawRow]]
READERS: dict[str, Reader] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".conll": read_conll,
    ".bio": read_conll,
    ".iob": read_conll,
}


def reader_for(file: File, documents: str | None = None) -> Reader | None:
    """`documents` says what one is in a file of plain text. Without it, such a file is not read."""
    suffix = format_of(file.name)
    if suffix == ".txt" and documents:
        return partial(_read_text, documents=documents)
    return read_conll if suffix in (".txt", ".tsv") and looks_like_conll(file) else READERS.get(suffix)


def _read_text(file: File, name: str, documents: str) -> Iterator[RawRow]:
    return read_json(file, name) if JSON_RECORD.match(beginning(file, name)) else read_prose(file, name, documents)
