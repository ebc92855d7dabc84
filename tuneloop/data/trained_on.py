"""The record, kept beside a model's weights, of the inputs that it and its ancestors were trained on."""

import sys
from array import array
from collections.abc import Iterable
from pathlib import Path

from tuneloop.errors import RunError

FILE = "trained_on.keys"
HEADER = b"tuneloop keys 1\n"


def write_keys(folder: Path, keys: Iterable[int]) -> None:
    (folder / FILE).write_bytes(HEADER + _little_endian(array("Q", sorted(set(keys)))).tobytes())


def read_keys(folder: Path) -> set[int]:
    """Empty for a model that tuneloop did not train."""
    if not (folder / FILE).exists():
        return set()
    content = (folder / FILE).read_bytes()
    if not content.startswith(HEADER):
        raise RunError(f"{folder / FILE} is damaged, or from a later tuneloop. Upgrade tuneloop.")
    return set(_little_endian(array("Q", content[len(HEADER) :])))


def _little_endian(keys: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        keys.byteswap()
    return keys
