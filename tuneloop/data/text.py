"""What every reader of a file shares."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Any, Literal, NamedTuple, Protocol, TextIO

from tuneloop.errors import DataError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


class RawRow(NamedTuple):
    place: str
    """File and line, or row number, for messages."""
    cells: dict[str, Any]


class File(Protocol):
    """A path, or a file that is fetched as it is read."""

    @property
    def name(self) -> str: ...

    def open(self, mode: Literal["rb"]) -> IO[bytes]: ...


def format_of(name: str) -> str:
    """The suffix, less that of any compression."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix


@contextmanager
def _open_bytes(file: File, name: str) -> Iterator[Any]:
    with file.open("rb") as stream:
        if not (compression := COMPRESSIONS.get(PurePath(file.name.lower()).suffix)):
            yield stream
            return
        import pyarrow

        try:
            yield io.BufferedReader(pyarrow.CompressedInputStream(stream, compression))
        except OSError as error:
            if error.errno:
                raise
            raise DataError(f"{name}: not a whole {compression} file: {error}. Fetch or write it again.") from error


@contextmanager
def open_text(file: File, name: str, newline: str | None = None) -> Iterator[TextIO]:
    try:
        with _open_bytes(file, name) as stream:
            encoding = "utf-16" if stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            with io.TextIOWrapper(stream, encoding, newline=newline) as text:
                yield text
    except UnicodeError as error:
        with _open_bytes(file, name) as stream:
            line = next((n for n, raw in enumerate(stream, 1) if raw.decode(errors="ignore").encode() != raw), 1)
        raise DataError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from error


def beginning(file: File, name: str, size: int = 2**16) -> str:
    with open_text(file, name) as text:
        return text.read(size)
