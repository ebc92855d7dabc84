"""Plain text files, read as documents."""

import re
from collections.abc import Iterator
from functools import partial

from tuneloop.data.text import File, RawRow, beginning, open_text
from tuneloop.errors import DataError

LONGEST = 100_000
"""Characters. A longer document is cut, so that memory stays bounded whatever the file."""
PARAGRAPH_BREAK = re.compile(r"\S\s*?\n[^\S\n]*\n\s*\S")
LAST_WORD = re.compile(r"\s\S{0,200}\Z")


def read_prose(file: File, name: str, documents: str = "auto") -> Iterator[RawRow]:
    """Each document keeps the blank lines after it, so together they are the file's text."""
    if documents == "auto":
        documents = "paragraph" if PARAGRAPH_BREAK.search(beginning(file, name)) else "line"
    pieces: list[str] = []
    size, number, first, filled, over, whole_line = 0, 1, 1, False, False, True
    with open_text(file, name) as text:
        for piece in iter(partial(text.readline, LONGEST), ""):
            if "\0" in piece:
                raise DataError(
                    f"{name}:{number}: a NUL is no part of plain text. Remove it, or save the file as UTF-8."
                )
            blank = piece.isspace()
            if pieces and ((over and not blank) or size >= LONGEST):
                document = "".join(pieces)
                cut = word.start() if not whole_line and (word := LAST_WORD.search(document)) else len(document)
                yield RawRow(f"{name}:{first}", {"text": document[:cut]})
                pieces, size, first, filled, over = [document[cut:]], 0, number, False, False
            pieces.append(piece)
            size, filled, ends = size + len(piece), filled or not blank, piece.endswith("\n")
            if filled and ends and (documents == "line" or (documents == "paragraph" and blank and whole_line)):
                over = True
            number, whole_line = number + ends, ends
    if document := "".join(pieces):
        yield RawRow(f"{name}:{first}", {"text": document})
