"""Checks on lengths and limits, and what becomes of a document that is longer than a pack."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.signedinteger[Any]]
Lengths: TypeAlias = Iterable[int] | Any  # or an array, a tensor, a column of a data set
Overlong: TypeAlias = Literal["error", "drop", "truncate", "split"]

MAX_CAPACITY = 2**31 - 1
# What a file may ask for in a few bytes. Packing that many documents takes some 8 GB.
MAX_DOCUMENTS = 200_000_000
MAX_LENGTH = 100_000_000


class Pieces(NamedTuple):
    """The spans of tokens to pack. With no overlong document, piece `i` is document `i`."""

    lengths: Integers
    documents: Integers | None = None
    starts: Integers | None = None
    overlong_documents: int = 0
    lost_documents: int = 0
    lost_tokens: int = 0


def check_integer(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, got {number}")
    return number


def check_choice(value: Any, name: str, choices: Iterable[Any]) -> None:
    if value not in (known := tuple(choices)):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}; got {value!r}")


def check_limits(capacity: Any, max_documents: Any) -> tuple[int, int | None]:
    return (
        check_integer(capacity, "capacity", most=MAX_CAPACITY),
        None if max_documents is None else check_integer(max_documents, "max_documents"),
    )


def as_lengths(lengths: Lengths) -> Integers:
    if isinstance(lengths, (str, bytes, Mapping, set)) or not isinstance(lengths, Iterable):
        raise TypeError(
            f"lengths must be a list or array of integers, got {type(lengths).__name__}"
        )
    values: Any = lengths.cpu() if hasattr(lengths, "cpu") else lengths
    if not hasattr(values, "__array__") and not isinstance(values, list):
        values = list(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(
            "lengths must hold one integer for each document, not its tokens"
        ) from None
    if array.ndim != 1:
        raise ValueError(f"lengths must have one dimension, got shape {list(array.shape)}")
    if not len(array):
        return np.zeros(0, dtype=np.int64)
    if array.dtype.kind not in "iu":
        entries = values if isinstance(values, list) else array.tolist()
        index = next((i for i, entry in enumerate(entries) if type(entry) is not int), 0)
        raise ValueError(f"lengths must hold integers, but lengths[{index}] is {entries[index]!r}")
    if array.dtype not in (np.int32, np.int64):
        array = array.astype(np.int64)
    if array.min() < 0:
        index = int(np.argmax(array < 0))
        raise ValueError(f"lengths must not be negative, but lengths[{index}] is {array[index]}")
    return array


def cut(lengths: Integers, capacity: int, overlong: Overlong) -> Pieces:
    check_choice(overlong, "overlong", get_args(Overlong))
    if lengths.max(initial=0) <= capacity:
        return Pieces(lengths)
    over = lengths > capacity
    count, tokens = int(over.sum()), int(lengths[over].sum())
    if overlong == "error":
        first = int(over.argmax())
        raise ValueError(
            f"{count} of {len(lengths)} documents are longer than the capacity of {capacity}; the "
            f"first is document {first}, with {lengths[first]} tokens. Raise the capacity to "
            f"{lengths.max()}, or set overlong to 'drop', 'truncate' or 'split'"
        )
    if overlong == "drop":
        kept = np.flatnonzero(~over)
        return Pieces(lengths[kept], kept, None, count, count, tokens)
    if overlong == "truncate":
        return Pieces(
            np.minimum(lengths, capacity), None, None, count, 0, tokens - count * capacity
        )
    parts = np.maximum(-(-lengths // capacity), 1)
    if (total := int(parts.sum(dtype=np.int64))) > max(MAX_DOCUMENTS, 2 * len(lengths)):
        raise ValueError(
            f"splitting at a capacity of {capacity} would give {total:,} documents, over the limit "
            f"of {MAX_DOCUMENTS:,}. The longest has {lengths.max():,} tokens"
        )
    documents = np.repeat(np.arange(len(lengths)), parts)
    starts = (np.arange(len(documents)) - (np.cumsum(parts) - parts)[documents]) * capacity
    return Pieces(np.minimum(lengths[documents] - starts, capacity), documents, starts, count)
