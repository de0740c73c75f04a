"""What `verify` found, and how it is printed."""

from __future__ import annotations

from dataclasses import dataclass

# What each check shows if it passes, and if it fails.
_MEANINGS = {
    "neighbour": ("other documents change nothing", "other documents leak in"),
    "future": ("later tokens change nothing", "later tokens leak in"),
    "alone": ("each document matches itself alone", "documents differ from themselves alone"),
    "columns": ("the batch has the examples' columns", "the batch lacks a column"),
    "training": ("nothing leaks in training mode", "other documents leak in when training"),
    "backward": ("no gradient crosses documents", "gradients leak between documents"),
    "gradient": ("gradients match those of each document alone", "gradients differ"),
    "targets": ("targets stop at each document's end", "targets cross documents"),
    "padding": ("no loss counts padding", "a loss counts padding"),
    "loss": ("losses match those without packing", "a loss differs from that without packing"),
    "loss_gradient": ("the losses' gradients match too", "the losses' gradients differ"),
}


class NotTested(Exception):
    """A check cannot be made. The message says what is left out, and why."""


@dataclass(frozen=True)
class Finding:
    """One check. `module` is where it first went wrong and `cause` is why, if they are known.

    `error` is a relative error. With a `tolerance` of 0 it is a count.
    """

    name: str
    error: float
    tolerance: float
    module: str | None = None
    cause: str | None = None

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        line = f"{'ok' if self.ok else 'FAILED':<8}{_MEANINGS[self.name][not self.ok]}"
        if self.module:
            line += f", {'most' if 'gradient' in self.name else 'first'} in {self.module}"
        if self.tolerance:
            line += f" (relative error {self.error:.1e}, tolerance {self.tolerance:.0e})"
        return f"{line}\n{'':<8}{self.cause}" if self.cause else line


@dataclass(frozen=True)
class ModelCheckReport:
    """What `verify` found. `ok` is the verdict, which says nothing of what is in `untested`."""

    findings: tuple[Finding, ...]
    untested: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    @property
    def module(self) -> str | None:
        """The name of the first module that leaks, or else of the first that differs."""
        return next((finding.module for finding in self.findings if not finding.ok), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        notes = ["Not tested:", *(f"- {note}" for note in self.untested)] if self.untested else []
        return "\n".join([*map(str, self.findings), *notes])
