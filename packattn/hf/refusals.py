"""The error for a model, or a call, that packattn cannot run correctly."""

from __future__ import annotations


class UnsupportedError(ValueError):
    """The model, or this call to it, needs something that packattn cannot honour."""


def refuse(who: object, reason: str) -> UnsupportedError:
    """The error to raise. `who` is a module, or the name of its class."""
    name = who if isinstance(who, str) else type(who).__name__
    return UnsupportedError(f'{name} cannot run with attn_implementation="packattn": {reason}')
