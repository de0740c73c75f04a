"""Where `cuda` has passed its checks and beaten `triton`, as `packattn tune` found.

There is one file for each GPU model, and it is only ever replaced whole, so neither readers nor
writers need a lock. The user's cache comes first, then `tuned/` beside this module, for results
that the repository keeps. A file that cannot be used costs a warning, never a call.
"""

from __future__ import annotations

import json
import os
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from packattn.backends.cuda import extension
from packattn.backends.gpu import Gpu
from packattn.backends.protocol import Call

FORMAT = "packattn-tuning"
VERSION = 1  # raise it when a field goes or changes its meaning
KEPT = Path(__file__).with_name("tuned")


class Form(NamedTuple):
    """All that the choice depends on. Lengths are out: they are on the device, and a document must
    get the same bits in every pack."""

    dtype: torch.dtype
    dim: int
    grouped: bool

    def __str__(self) -> str:
        heads = "grouped" if self.grouped else "equal"
        return f"{str(self.dtype).removeprefix('torch.')}, head size {self.dim}, {heads} heads"


FORMS = tuple(
    Form(dtype, dim, grouped)
    for dtype in (torch.bfloat16, torch.float16)
    for dim in (64, 128)
    for grouped in (False, True)
)


def prefers_cuda(target: Gpu, call: Call) -> bool:
    forms = cuda_forms(target)
    if not forms:
        return False
    heads, dim = call.q.shape[-2:]
    return (call.q.dtype, dim, heads != call.k.shape[-2]) in forms


@cache
def cuda_forms(target: Gpu) -> frozenset[Form]:
    """Read once in a process, so that another's `packattn tune` changes no run halfway."""
    if extension.why_missing():
        return frozenset()
    own = user_file(target)
    for path in own, KEPT / own.name:
        try:
            return _parse(json.loads(path.read_bytes()), target)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, RecursionError) as error:
            if path == own:
                warnings.warn(
                    f"packattn is ignoring {path}: {error}. Run `packattn tune` again",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return frozenset()


def save(target: Gpu, winners: Iterable[Form], evidence: Mapping[str, Any]) -> Path:
    """`winners` are the forms that `cuda` should get. `evidence` is for people, and never read."""
    record = {**_identity(target), "cuda": [str(form) for form in winners], "evidence": evidence}
    path = user_file(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        unfinished.write_text(json.dumps(record, indent=1) + "\n")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    cuda_forms.cache_clear()
    return path


def user_file(target: Gpu) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    model = "-".join(re.findall("[a-z0-9]+", target.name.lower()))
    return Path(cache_home, "packattn", "tuned", f"{model}.json")


def _identity(target: Gpu) -> dict[str, Any]:
    """What a file must say to count here."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "gpu": target.name,
        "arch": target.arch,
        "kernels": extension.load().SOURCE_DIGEST,
    }


def _parse(record: object, target: Gpu) -> frozenset[Form]:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for field, expected in _identity(target).items():
        if record.get(field) != expected:
            raise ValueError(f"it has {field} {record.get(field)!r}, and this needs {expected!r}")
    names = record.get("cuda")
    if not isinstance(names, list):
        raise ValueError("it has no list under 'cuda'")
    return frozenset(form for form in FORMS if str(form) in names)
