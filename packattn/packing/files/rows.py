"""A row of a file, which knows where it came from."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple


class Row(NamedTuple):
    where: str  # for messages: the file, and the line or row
    values: dict[str, Any]  # by column name, in the form that `normal` gives


class Reading(NamedTuple):
    """What the caller wants of a file, which decides how an ambiguous one is read.

    Attributes:
        columns: The names that it looks for. A first line with one of them is a header.
        bare_counts: Whether two numbers on a line, with no header, are a length and a count.
    """

    columns: Collection[str]
    warn: Callable[[str], object] = warnings.warn
    bare_counts: bool = False


@functools.lru_cache(maxsize=1024)
def normal(name: str) -> str:
    name = name.encode(errors="replace").decode().removeprefix("# ")  # as `np.savetxt` writes it
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def normal_names(raw: Iterable[str], where: str) -> list[str]:
    names = [normal(name) for name in raw]
    if len(set(names)) < len(names):
        for name in filter(None, names):
            if names.count(name) > 1:
                raise ValueError(f"{where}: two columns are named {name!r}")
    return names


def need(module: str, purpose: object, extra: str = "data") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}: install it, or the `{extra}` extra"
        ) from None
