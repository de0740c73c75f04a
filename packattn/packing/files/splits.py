"""Which split a file's name puts it in, and which split to read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Any

from packattn.packing.files.rows import Reading

# The words that `datasets` knows. It minds their case, and takes train_a and train_b for one split.
_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"(\w+)-\d{5,}-of-\d{5,}")


def kind_of(name: str) -> str | None:
    """Train, validation or test, if the name of a file, a folder or a split says so."""
    for kind, words in _WORDS.items():
        if re.search(rf"(^|[-._ \d])({words})(set|data)?([-._ \d]|$)", name.lower()):
            return kind
    return None


def group_by_name(files: Iterable[str]) -> dict[str, list[str]]:
    """Files whose names say nothing are train, unless others are."""
    splits: dict[Any, list[str]] = {}
    for file in files:
        name = PurePath(file).name
        shard = _SHARD.match(name)
        splits.setdefault(shard[1] if shard and kind_of(shard[1]) else kind_of(name), []).append(
            file
        )
    unnamed = splits.pop(None, None)
    return {"train": unnamed} | splits if unnamed and not _trains(splits) else splits


def choose_split(name: object, splits: Collection[Any], split: str | None, reading: Reading) -> Any:
    """The split that was asked for, or the only one, or else the one to train on."""
    names = ", ".join(str(other) for other in splits if other is not None)
    if split is not None:
        if split not in splits:
            only = f", only {names}" if names else ""
            raise ValueError(f"{name} has no split {split!r}{only}")
        return split
    if len(splits) == 1:
        return next(iter(splits))
    if len(trains := ["train"] if "train" in splits else _trains(splits)) != 1:
        raise ValueError(f"{name} has the splits {names}; choose one with --split")
    reading.warn(f"{name} has the splits {names}; reading {trains[0]} alone")
    return trains[0]


def warn_of_mixing(files: Iterable[PurePath], reading: Reading) -> None:
    kinds = {kind_of(file.name) or kind_of(file.parent.name): file for file in files}
    if "train" in kinds and (other := kinds.get("test") or kinds.get("validation")):
        reading.warn(f"{other} is read with {kinds['train']}, though its name is another split's")


def _trains(splits: Collection[str]) -> list[str]:
    return [split for split in splits if kind_of(split) == "train"]
