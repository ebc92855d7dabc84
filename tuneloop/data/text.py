"""What every reader of a text format shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tuneloop.errors import DataError


class RawRow(NamedTuple):
    place: str
    """File and line, or row number, for messages."""
    cells: dict[str, Any]


@contextmanager
def open_text(path: Path, name: str, newline: str | None = None) -> Iterator[TextIO]:
    with path.open("rb") as stream:
        encoding = "utf-16" if stream.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        with path.open(encoding=encoding, newline=newline) as text:
            yield text
    except UnicodeError as error:
        with path.open("rb") as stream:
            line = next(n for n, raw in enumerate(stream, 1) if raw.decode(errors="ignore").encode() != raw)
        raise DataError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error
