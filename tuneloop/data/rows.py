"""A row by role, and the hashes that give it its split and find its duplicates."""

import ast
import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuneloop.data.columns import Columns
from tuneloop.data.example import IGNORED, Example
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError

SPEAKERS = ("system", "user", "assistant")
TEXT_ROLES = ("system", "instruction", "input")
# As JSON, or as Python prints them, which is how pandas writes them to a table.
WRITTEN_TURNS = re.compile(
    r"""(?s)\s*\[?\s*\{(?=\s*["'](role|content)["']).*["']role["']\s*:\s*["'](system|user|assistant)"""
)
Turns = list[dict[str, str]]


class UnusableRow(Exception):
    """A well-formed row with nothing to learn from. Its message is the reason in the data report."""


def key_of(text: str) -> int:
    """64 bits of a request or a document, whatever its case, spacing and accent encoding.

    Splits and the record of what a model was trained on both rest on this, so it must never change.
    """
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
    return int.from_bytes(hashlib.sha256(" ".join(folded.split()).encode()).digest()[:8])


@dataclass(frozen=True)
class Row:
    inputs: dict[str, Any]
    """What a caller of the served model would send, by role."""
    references: list[str]
    """Training uses the first, and scoring the best."""
    tokens: Example | None = None
    """For a row that arrived tokenised."""
    rejected: str | None = None
    """In a preference pair, the response that is worse than the reference."""
    documents: Sequence[int] = ()
    """For a block of a corpus, the keys of the documents that it is cut from."""
    regression: bool = False
    """Whether it is a test row that only guards, and is no part of the metrics."""
    slice: str | None = None

    @property
    def request(self) -> str:
        """All that the user says."""
        turns = [turn["content"] for turn in self.inputs.get("messages", []) if turn["role"] == "user"]
        return "\n\n".join([*turns, *(self.inputs[r] for r in ("instruction", "input", "text") if r in self.inputs)])

    @cached_property
    def key(self) -> int:
        return key_of(self.request)

    @property
    def identity(self) -> bytes:
        """Equal for rows that would make the same example."""
        tokens = self.tokens and [self.tokens.input_ids, self.tokens.labels]
        text = json.dumps([self.inputs, self.references, tokens, self.rejected], sort_keys=True, ensure_ascii=False)
        return hashlib.sha256(unicodedata.normalize("NFC", text).encode()).digest()[:16]


def parse_row(raw: RawRow, columns: Columns) -> Row:
    inputs: dict[str, Any] = {role: text for role in TEXT_ROLES if (text := text_of(raw, columns, role)).strip()}
    if "messages" in columns:
        inputs["messages"], references = split_last(turns_of(raw, columns, "messages"))
    else:
        cell, place = _cell(raw, columns, "output")
        references = [_text(part, place) for part in (cell if isinstance(cell, list) else [cell])]
    row = Row(inputs, [text for text in references if text.strip()])
    if not row.request.strip():
        raise UnusableRow("empty_input")
    if not row.references:
        raise UnusableRow("empty_output")
    return row


def text_of(raw: RawRow, columns: Columns, role: str) -> str:
    """Empty for a role that has no column."""
    return _text(*_cell(raw, columns, role)) if role in columns else ""


def _cell(raw: RawRow, columns: Columns, role: str) -> tuple[Any, str]:
    """The cell, and its place for a message."""
    return raw.cells.get(columns[role]), f"{raw.place}: {columns[role]!r}"


def _text(cell: Any, place: str) -> str:
    """A cell as text. A list, such as an abstract's sentences, is joined with spaces."""
    if cell is None:
        return ""
    if isinstance(cell, list) and all(isinstance(part, str) for part in cell):
        cell = " ".join(part.strip() for part in cell)
    elif isinstance(cell, bool | int | float):
        cell = json.dumps(cell)
    elif not isinstance(cell, str):
        raise DataError(f"{place} holds a {type(cell).__name__}, not text. Convert it, or set data.columns.")
    try:
        cell.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{place} holds half a character ({cell[error.start]!a}). Mend or remove it.") from error
    return str(cell).replace("\r\n", "\n")


def holds_turns(raw: RawRow, columns: Columns, role: str) -> bool:
    """Whether a cell that may be either is messages rather than text."""
    cell = raw.cells.get(columns[role]) if role in columns else None
    if isinstance(cell, str):
        return bool(WRITTEN_TURNS.match(cell))
    return isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell))


def turns_of(raw: RawRow, columns: Columns, role: str) -> Turns:
    cell, place = _cell(raw, columns, role)
    if isinstance(cell, str) and cell.strip():
        cell = _written_turns(cell, place)
    cell = [cell] if isinstance(cell, dict) else cell or []
    if not isinstance(cell, list) or not all(isinstance(t, dict) and {"role", "content"} <= t.keys() for t in cell):
        raise DataError(f"{place} must be a list of messages, each with a role and a content.")
    for turn in cell:
        if turn["role"] not in SPEAKERS or turn.get("tool_calls"):
            raise DataError(f"{place} has a tool call or the role {turn['role']!r}. Use {', '.join(SPEAKERS)} text.")
    return [{"role": turn["role"], "content": _text(turn["content"], place)} for turn in cell]


def _written_turns(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
        raise DataError(f"{place} is text that is not a JSON list of messages: {error}.") from error


def split_last(turns: Turns) -> tuple[Turns, list[str]]:
    """The turns before the last assistant turn, and that turn. Nothing after it has a target."""
    last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=len(turns))
    return turns[:last], [turn["content"] for turn in turns[last : last + 1]]


def parse_tokens(raw: RawRow, vocabulary_size: int) -> Example:
    """A row that is already `input_ids` and `labels`, less the padding that its attention mask marks."""
    ids, labels, mask = (raw.cells.get(column) for column in ("input_ids", "labels", "attention_mask"))
    for column, values, extra in (("input_ids", ids, None), ("labels", labels, IGNORED)):
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise DataError(f"{raw.place}: {column!r} must be a list of integers.")
        if (bad := next((v for v in values if v != extra and not 0 <= v < vocabulary_size), None)) is not None:
            raise DataError(
                f"{raw.place}: {column!r} holds the id {bad}, outside the model's vocabulary of "
                f"{vocabulary_size}. Tokenise with this model's tokenizer, and ignore positions with {IGNORED}."
            )
    assert isinstance(ids, list)
    assert isinstance(labels, list)
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise DataError(f"{raw.place}: 'attention_mask' must be a list as long as 'input_ids'.")
    return Example(ids, labels)
