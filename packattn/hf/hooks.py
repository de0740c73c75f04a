"""The forward hooks that models pickled by packattn 0.1.0 name. Loading removes them."""


def _before(*_: object) -> None:
    """Does nothing: `registration` intercepts the call."""


def _after(*_: object) -> None:
    """Does nothing, like `_before`."""
