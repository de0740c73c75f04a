"""An output is built in a scratch folder beside its place, and moved there once it is whole."""

from __future__ import annotations

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = "packattn.lock"  # a run holds it, and the system lets go of it when the run dies


@contextlib.contextmanager
def staged(target: Path | None) -> Iterator[Path | None]:
    """A path in a scratch folder, which takes the place of `target` only if all goes well."""
    if target is None:
        yield None
        return
    name, target = f"new{target.suffix}", target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.packattn-", dir=target.parent))
    try:
        with FileLock(scratch / _LOCK):
            yield scratch / name
            if target.is_dir():
                target.rename(scratch / "old")
            (scratch / name).replace(target)
    finally:
        _remove(scratch, target)


def clear_abandoned(target: Path) -> None:
    """Removes the scratch folders that killed runs left beside `target`."""
    target = target.resolve()
    for scratch in target.parent.glob(f".{glob.escape(target.name)}.packattn-{'?' * 8}"):
        # Another run may hold the lock, or the folder may be another user's.
        with contextlib.suppress(Timeout, OSError):
            with FileLock(scratch / _LOCK, timeout=0):
                pass
            _remove(scratch, target)


def _remove(scratch: Path, target: Path) -> None:
    if (scratch / "old").exists() and not target.exists():  # stopped between the two renames
        (scratch / "old").rename(target)
    shutil.rmtree(scratch, ignore_errors=True)
