"""Decides which column plays which role."""

from collections.abc import Mapping, Sequence

from tuneloop.errors import DataError, suggest

Columns = dict[str, str]
"""Role → column."""

TOKENIZED: Columns = {"input_ids": "input_ids", "labels": "labels"}

USUAL_NAMES = {
    "system": ("system",),
    "instruction": ("instruction",),
    "input": ("input", "prompt", "question", "source", "context", "text", "document", "article", "dialogue"),
    "output": ("output", "response", "completion", "answer", "target", "summary", "highlights"),
    "messages": ("messages",),
    "chosen": ("chosen", "chosen_response", "preferred"),
    "rejected": ("rejected", "rejected_response"),
}
# Beside an instruction, these usually hold where a row came from, or the whole prompt again.
ONLY_WITHOUT_INSTRUCTION = {"source", "text", "prompt"}


def map_columns(
    source: str,
    present: Sequence[str],
    usual: Mapping[str, Sequence[str]],
    given: Mapping[str, str],
    shapes: Sequence[Sequence[str]],
    also: Sequence[str] = (),
) -> Columns:
    """The roles that `given` names, and the rest of `usual` by their usual names. Never a guess between two.

    Each of `shapes` is a set of roles that makes a row. The first is the one to suggest. `also` is one more,
    which is settled for only after the other roles have been looked for.
    """
    roles, columns = list(usual), dict(given)

    def complete() -> bool:
        return any(columns.keys() >= set(shape) for shape in shapes)

    for role, column in given.items():
        if column not in present:
            raise DataError(f"data.columns.{role}: {source} has no column {column!r}. {suggest(column, present)}")
    if not given and "output" in roles and set(TOKENIZED) <= set(present):
        return dict(TOKENIZED)
    if not complete():
        for role in roles:
            if role not in columns and (found := _detect(source, present, role, usual[role], columns)):
                columns[role] = found
    if "messages" in columns:
        if "output" in columns:
            raise DataError(
                f"{source} has both conversations and a response column. Choose with "
                f"`columns: {{messages: {columns['messages']}}}`, or by naming the input and the output."
            )
        columns = {role: column for role, column in columns.items() if role not in ("instruction", "input", "text")}
    if not complete() and not (also and columns.keys() >= set(also)):
        example = ", ".join(f"{role}: {letter}" for role, letter in zip(shapes[0], "ABC", strict=False))
        raise DataError(
            f"{source}: cannot tell the {' and the '.join(shapes[0])} among the columns "
            f"{', '.join(map(repr, present))}. Name them under data, as in `columns: {{{example}}}`. "
            f"The roles are: {', '.join(roles)}."
        )
    return {role: columns[role] for role in roles if role in columns}


def _detect(source: str, present: Sequence[str], role: str, usual: Sequence[str], taken: Columns) -> str | None:
    names = set(usual) - (ONLY_WITHOUT_INSTRUCTION if "instruction" in taken else set())
    found = [column for column in present if column.strip().lower() in names and column not in taken.values()]
    if len(found) > 1:
        raise DataError(
            f"{source}: the {role} could be any of {', '.join(map(repr, found))}. "
            f"Choose under data, as in `columns: {{{role}: {found[0]}}}`."
        )
    return found[0] if found else None
