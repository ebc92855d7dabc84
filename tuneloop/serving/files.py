"""A file of inputs for `tuneloop generate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuneloop.data.columns import USUAL_NAMES, map_columns
from tuneloop.data.formats import reader_for
from tuneloop.data.rows import TEXT_ROLES, text_of, turns_of
from tuneloop.data.text import RawRow
from tuneloop.errors import DataError

SHAPES = (("input",), ("instruction",), ("messages",))


def read_inputs(path: Path, scored: bool) -> Iterator[tuple[str, Any]]:
    """Each input with its place. `scored` also reads the responses, which a reward model needs."""
    if not (reader := reader_for(path, "line")):
        raise DataError(f"{path} is no file that tuneloop reads. Use .txt with an input on each line, .jsonl or .csv.")
    if not (rows := list(reader(path, str(path)))):
        raise DataError(f"{path} has no rows.")
    present = list({column: None for raw in rows for column in raw.cells})
    usual = {role: USUAL_NAMES[role] for role in (*TEXT_ROLES, "messages", *["output"] * scored)}
    try:
        columns = map_columns(str(path), present, usual, {}, SHAPES)
    except DataError:
        raise DataError(
            f"{path}: cannot tell the input among the columns {', '.join(map(repr, present))}. Name one of them input."
        ) from None
    return ((raw.place, _input(raw, columns, scored, is_line=path.suffix.lower() == ".txt")) for raw in rows)


def _input(raw: RawRow, columns: dict[str, str], scored: bool, is_line: bool) -> Any:
    fields: dict[str, Any] = {role: text_of(raw, columns, role) for role in columns if role != "messages"}
    if "messages" in columns:
        turns = turns_of(raw, columns, "messages")
        answered = turns[-1:] and turns[-1]["role"] == "assistant" and not scored
        return fields | {"messages": turns[:-1] if answered else turns}
    if len(fields) > 1:
        return fields
    [text] = fields.values()
    return text.strip("\n") if is_line else text
