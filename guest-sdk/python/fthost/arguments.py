"""Checks that values fit the contract's types, since the bindings trap on any that does not.

`place` names the value in a message, and `index` is that of its item in a batch.
"""

import json
import math
import operator
import os
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Sized
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from .errors import InvalidError, invalid

T = TypeVar("T")


def unexpected(place: str, found: object, expected: str, index: int | None = None) -> InvalidError:
    return invalid(f"{place} is {reprlib.repr(found)}; expected {expected}", index)


def text(place: str, value: object) -> str:
    if not isinstance(value, str):
        raise unexpected(place, value, "text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise unexpected(place, value, "text without lone surrogates") from None
    return value


def path(place: str, value: object) -> str:
    if not isinstance(value, os.PathLike):
        return text(place, value)
    given = Path(text(place, os.fspath(value)))
    return os.path.relpath(given, "/") if _is_under_current_folder(given) else str(given)


def _is_under_current_folder(given: Path) -> bool:
    """A guest's current folder calls itself `/`, so `Path("model").resolve()` is `/model`, unknown to the host."""
    known = next(filter(os.path.exists, (given, *given.parents[:-1])), None) if given.is_absolute() else None
    if known is None:
        return False
    # Without a descriptor, the C library would find `tmp/a` in a granted `/tmp/a` too.
    current = os.open(".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        return os.path.samestat(os.stat(known), os.stat(known.relative_to("/"), dir_fd=current))
    except OSError:
        return False
    finally:
        os.close(current)


def unsigned(place: str, value: Any, bits: int, index: int | None = None) -> int:
    if not (hasattr(value, "__index__") and 0 <= operator.index(value) < 1 << bits):
        raise unexpected(place, value, f"a whole number from 0 to {(1 << bits) - 1}", index)
    return operator.index(value)


def finite(place: str, value: Any, index: int | None = None) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, OverflowError):
        pass
    raise unexpected(place, value, "a finite number", index)


def items(place: str, values: Iterable[T], index: int | None = None) -> list[T]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise unexpected(place, values, "a list", index)
    return list(values)


def ids(place: str, values: Iterable[int], index: int | None = None) -> list[int]:
    values = items(place, values, index)
    try:
        return array("I", values).tolist()
    except (TypeError, OverflowError):
        pass
    # The slow way finds which one is wrong.
    return [unsigned(f"{place}[{at}]", value, 32, at if index is None else index) for at, value in enumerate(values)]


def numbers(place: str, values: Iterable[float], index: int | None = None) -> list[float]:
    values = items(place, values, index)
    try:
        if all(map(math.isfinite, values)):
            return list(map(float, values))
    except (TypeError, OverflowError):
        pass
    return [finite(f"{place}[{at}]", value, index) for at, value in enumerate(values)]


def sequences(place: str, values: Iterable[Iterable[int]]) -> list[list[int]]:
    return [ids(f"{place}[{index}]", sequence, index) for index, sequence in enumerate(items(place, values))]


def require_length(place: str, values: Sized, expected: int, each: str, index: int | None = None) -> None:
    if len(values) != expected:
        raise invalid(f"{place} has {len(values)} items; expected {expected}, one for each {each}", index)


def json_object(place: str, value: object) -> str:
    if not isinstance(value, Mapping):
        raise unexpected(place, value, "a dictionary")
    return json.dumps(_plain(place, value), ensure_ascii=False)


def _plain(place: str, value: object) -> object:
    match value:
        case Enum():
            return _plain(place, value.value)
        case None | int():
            return value
        case str() | os.PathLike():
            return path(place, value)
        case Mapping():
            return {text(f"a key of {place}", key): _plain(f"{place}.{key}", item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_plain(f"{place}[{at}]", item) for at, item in enumerate(value)]
        case _ if hasattr(value, "__float__"):
            return finite(place, value)
        case _:
            raise unexpected(place, value, "text, a path, a number, a bool, None, a list or a dictionary")
