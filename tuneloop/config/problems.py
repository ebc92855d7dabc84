"""Turns pydantic's findings into messages about keys."""

import re
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError

from tuneloop.config.schema import RECIPE_SECTIONS, Pipeline
from tuneloop.errors import suggest


class Problem(NamedTuple):
    keys: tuple[object, ...]
    message: str


def explain(error: ValidationError) -> Iterator[Problem]:
    for finding in error.errors():
        keys, value = finding["loc"], finding["input"]
        match finding["type"]:
            case "extra_forbidden":
                message = f"unknown key. {_nearest_key(keys)}"
            case "missing":
                message = "this key is required."
            case "literal_error":
                allowed = re.findall("'(.*?)'", finding["ctx"]["expected"])
                message = f"{value!r} is not allowed. {suggest(value, allowed)}"
            case "model_type":
                message = f"expected a section with keys ({', '.join(_fields(keys))}), not {value!r}."
            case "bool_type":
                message = f"expected true or false, not {value!r}."
            case "int_type" | "float_type" if isinstance(value, str) and re.fullmatch(r"[-+.\d_e]*\d", value):
                message = f"expected a number, not the text {value!r}. Remove its quotes."
            case "value_error":
                message = f"{finding['ctx']['error']}."
            case _:
                message = f"{finding['msg'].replace('Input should be', 'expected')}, not {value!r}."
        if keys[:1] == ("notify",) and "://" in str(value):
            message = message.replace(repr(value), "that")
        yield Problem(keys, message)


def _nearest_key(keys: Sequence[Any]) -> str:
    *section, key = keys
    # A recipe's own section is offered last, as several have a key of one name.
    inner = [f"launch.{name}" for name in ("slurm", "sagemaker") if section == ["launch"]]
    for name in [*sorted(Pipeline.model_fields, key=RECIPE_SECTIONS.__contains__), *inner]:
        if key in _fields(name.split(".")):
            return f"Did you mean '{name}.{key}'?"
    return suggest(key, _fields(section))


def _fields(keys: Sequence[Any]) -> list[str]:
    section = section_of(_annotation(keys))
    return list(section.model_fields) if section else []


def _annotation(keys: Sequence[Any]) -> Any:
    annotation: Any = Pipeline
    for key in keys:
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif get_origin(annotation) is list:
            annotation = get_args(annotation)[0]
        elif section := section_of(annotation):
            annotation = section.model_fields[key].annotation
    return annotation


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The model in `Model` or `Model | None`."""
    options = get_args(annotation) if get_origin(annotation) is UnionType else (annotation,)
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)
