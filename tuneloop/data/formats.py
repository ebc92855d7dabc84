"""A reader for each file format.

JSON and CSV are parsed here rather than by `datasets`, whose readers guess types: they turn the answer
`007` into 7, `NA` into a gap and `"2020-01-01"` into a timestamp, and cannot name a bad line.
"""

import csv
import glob
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tuneloop.data.conll import looks_like_conll, read_conll
from tuneloop.data.text import RawRow, open_text
from tuneloop.errors import DataError

DELIMITERS = ",;\t|"


def read_json(path: Path, name: str) -> Iterator[RawRow]:
    """An array of objects, or one object a line, whatever the extension says."""
    with open_text(path, name) as text:
        is_array = next((line for line in text if line.strip()), "").lstrip().startswith("[")
        text.seek(0)
        if is_array:
            for number, value in enumerate(_parse_json(text.read(), name, 0), 1):
                yield _object(f"{name}, row {number}", value)
        else:
            for number, line in enumerate(text, 1):
                if line.strip():
                    yield _object(f"{name}:{number}", _parse_json(line.rstrip(), name, number - 1))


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


def read_csv(path: Path, name: str) -> Iterator[RawRow]:
    csv.field_size_limit(sys.maxsize)
    with open_text(path, name, newline="") as text:
        first_line = next((line for line in text if line.strip()), "")
        text.seek(0)
        delimiter = max(DELIMITERS, key=first_line.count)
        # A space after each separator of the header belongs to the separator.
        spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter)
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True)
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


def read_parquet(path: Path, name: str) -> Iterator[RawRow]:
    import datasets
    import pyarrow

    try:
        # Streamed, so that `datasets` keeps no second copy in a cache that it checks by modification time.
        yield from read_dataset(datasets.IterableDataset.from_parquet(glob.escape(str(path))), name)
    except pyarrow.ArrowException as error:
        raise DataError(f"{name}: not a whole Parquet file: {error}") from error


def read_dataset(dataset: Any, name: str) -> Iterator[RawRow]:
    """A class label is read as its name."""
    labels = {column: getattr(kind, "feature", kind) for column, kind in (dataset.features or {}).items()}
    names = {column: dict(enumerate(kind.names)) for column, kind in labels.items() if hasattr(kind, "names")}
    for number, cells in enumerate(dataset, 1):
        for column, named in names.items():
            cell = cells[column]
            cells[column] = [named.get(label) for label in cell] if isinstance(cell, list) else named.get(cell)
        yield RawRow(f"{name}, row {number}", cells)


Reader = Callable[[Path, str], Iterator[RawRow]]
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


def reader_for(path: Path) -> Reader | None:
    suffix = path.suffix.lower()
    return read_conll if suffix in (".txt", ".tsv") and looks_like_conll(path) else READERS.get(suffix)
