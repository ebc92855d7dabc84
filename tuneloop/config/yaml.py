"""YAML 1.2, as DVC reads it: `1e-4` is a number, and `no` is a word."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tuneloop.errors import ParamsError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ParamsError(f"{path.name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


def parse(text: str, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem).split(" with value")[0]
        mend = " Indent with spaces." if "\\t" in problem else ""
        raise ParamsError(f"{origin}:{line}: not valid YAML: {problem}.{mend}") from error
    except (YAMLError, ValueError) as error:
        raise ParamsError(f"{origin}: not valid YAML: {error}") from error


def dump(document: Any) -> str:
    """Keeps the order of keys, and the comments of a document that was loaded with them."""
    writer, text = YAML(), io.StringIO()
    writer.width = 1_000_000
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(document, text)
    return text.getvalue()


def line_of(text: str, keys: Sequence[object]) -> int:
    """The line of the deepest of `keys` that the document holds."""
    node, line = YAML().load(text), 0
    for key in keys:
        if not isinstance(node, CommentedMap) or key not in node:
            break
        # A key that arrived through a `<<` merge has no line of its own here.
        line = (node.lc.data or {}).get(key, [line])[0]
        node = node[key]
    return line + 1
