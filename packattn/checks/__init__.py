"""Checks of a backend against dense attention, for the commands and the tests."""

from __future__ import annotations

from collections.abc import Callable

from packattn.checks import accuracy, counting, isolation
from packattn.checks.subject import Subject
from packattn.layout import Layout

__all__: list[str] = []

# Empty and single tokens, one either side of a tile, both size classes, and a shared delta.
LENGTHS = (1, 0, 17, 63, 65, 130, 290)
PADDING = 5


def _on_the_pack(check: Callable[[Subject, Layout, int], None]) -> Callable[[Subject], None]:
    return lambda subject: check(subject, Layout.from_lengths(LENGTHS), sum(LENGTHS) + PADDING)


# Each raises `Mismatch` if it finds a fault.
CHECKS = {
    "output and gradients": _on_the_pack(accuracy.check),
    "counting probe": _on_the_pack(counting.check),
    "isolation": _on_the_pack(isolation.check),
}
