"""The error for a model, or a call, that packattn cannot run correctly."""

from __future__ import annotations

from typing import Any, ClassVar, NoReturn

UNSEEN_CALL = (
    "the model's arguments were not seen, so its boundaries are unknown. Call model(...), not "
    "model.forward(...) or a single layer"
)


class UnsupportedError(ValueError):
    """The model, or this call to it, needs something that packattn cannot honour."""


def refuse(who: object, reason: str) -> UnsupportedError:
    """The error to raise. `who` is a module, or the name of its class."""
    name = who if isinstance(who, str) else type(who).__name__
    return UnsupportedError(f'{name} cannot run with attn_implementation="packattn": {reason}')


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """A refusal that is also an `AttributeError`, so that `hasattr` returns False."""


class NotATensor:
    """Stands where a model expects a tensor. Using it as one is refused, for `reason`."""

    model_name = "The model"
    reason: ClassVar[str]

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(*refuse(self.model_name, self.reason).args)

    def _misused(self, *_: object, **__: object) -> NoReturn:
        raise refuse(self.model_name, self.reason)

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = _misused
    __and__ = __rand__ = __or__ = __ror__ = __lt__ = __gt__ = __invert__ = _misused
    __matmul__ = __rmatmul__ = __truediv__ = _misused

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for value in given if isinstance(value, (list, tuple)) for x in value]
        names = (value.model_name for value in given if isinstance(value, cls))
        raise refuse(next(names, cls.model_name), cls.reason)
