"""CoNLL files: a token and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from tuneloop.data.entities import TAG
from tuneloop.data.text import RawRow, open_text
from tuneloop.errors import DataError


def read_conll(path: Path, name: str) -> Iterator[RawRow]:
    """The token is the first field of a line, and the tag the last."""
    with open_text(path, name) as text:
        lines = ((number, _fields(line)) for number, line in enumerate(text, 1))
        for in_sentence, group in groupby(lines, lambda line: bool(line[1])):
            if in_sentence:
                sentence = list(group)
                for number, fields in sentence:
                    if not _is_tagged(fields):
                        raise DataError(f"{name}:{number}: expected a token and then a tag, such as O or B-PER.")
                tokens, tags = ([fields[at] for _, fields in sentence] for at in (0, -1))
                yield RawRow(f"{name}:{sentence[0][0]}", {"tokens": tokens, "tags": tags})


def looks_like_conll(path: Path) -> bool:
    try:
        with open_text(path, path.name) as text:
            first = list(islice(filter(None, map(_fields, text)), 3))
    except DataError:
        return False
    return bool(first) and all(map(_is_tagged, first))


def _fields(line: str) -> list[str]:
    """None for a blank line, a document's start or a comment. Other kinds of space can be tokens."""
    fields = re.findall(r"[^ \t\n]+", line)
    is_comment = line.startswith("# ") and not _is_tagged(fields)
    return [] if is_comment or fields[:1] == ["-DOCSTART-"] else fields


def _is_tagged(fields: list[str]) -> bool:
    return len(fields) > 1 and TAG.fullmatch(fields[-1]) is not None
