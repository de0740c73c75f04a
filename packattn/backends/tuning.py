"""What `packattn tune` found: where `cuda` passed and beat `triton`, and Triton's best tiles.

There is one file for each GPU model, and it is only ever replaced whole, so neither readers nor
writers need a lock. The user's cache comes first, then `tuned/` beside this module, for results
that the repository keeps. A file that cannot be used costs a warning, never a call.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from packattn.backends.call import Call
from packattn.backends.cuda import extension
from packattn.backends.gpu import Gpu
from packattn.backends.triton import tiles
from packattn.backends.triton.tiles import Plan, Tiles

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


class Choice(NamedTuple):
    cuda: frozenset[Form] = frozenset()  # the forms that `auto` gives to `cuda`
    plans: Mapping[int, Plan] = {}  # by head dim, where other tiles beat the table's in 16 bits


def prefers_cuda(target: Gpu, call: Call) -> bool:
    forms = load(target).cuda
    if not forms:
        return False
    heads, dim = call.q.shape[-2:]
    return (call.q.dtype, dim, heads != call.k.shape[-2]) in forms


@cache
def load(target: Gpu) -> Choice:
    """Read once in a process, so that another's `packattn tune` changes no run halfway."""
    own = user_file(target)
    for path in own, KEPT / own.name:
        try:
            return _parse(json.loads(path.read_bytes()), target)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, RecursionError, ImportError) as error:
            if path == own:
                warnings.warn(
                    f"packattn is ignoring {path}: {error}. Run `packattn tune` again",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return Choice()


def save(target: Gpu, choice: Choice, evidence: Mapping[str, Any]) -> Path:
    """`evidence` is for people, and never read."""
    record = {
        **_identity(target),
        "kernels": None if extension.why_missing() else extension.load().SOURCE_DIGEST,
        "cuda": [str(form) for form in FORMS if form in choice.cuda],
        "triton_kernels": _triton_digest() if choice.plans else None,
        "triton_tiles": {dim: plan._asdict() for dim, plan in choice.plans.items()},
        "evidence": evidence,
    }
    path = user_file(target)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.part")
    try:
        unfinished.write_text(json.dumps(record, indent=1) + "\n")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    load.cache_clear()
    return path


def user_file(target: Gpu) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    model = "-".join(re.findall("[a-z0-9]+", target.name.lower()))
    return Path(cache_home, "packattn", "tuned", f"{model}.json")


def _identity(target: Gpu) -> dict[str, Any]:
    """What a file must say to count here."""
    return {"format": FORMAT, "version": VERSION, "gpu": target.name, "arch": target.arch}


def _triton_digest() -> str:
    """Tiles were checked with one Triton and one source, and count for no other."""
    sources = sorted(Path(tiles.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest[:16]}-triton{importlib.import_module('triton').__version__}"


def _parse(record: object, target: Gpu) -> Choice:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    _require(record, _identity(target))
    return Choice(_parse_forms(record), _parse_plans(record, target))


def _parse_forms(record: dict[str, Any]) -> frozenset[Form]:
    names = record.get("cuda")
    if not isinstance(names, list):
        raise ValueError("it has no list under 'cuda'")
    if not names or extension.why_missing():
        return frozenset()
    _require(record, {"kernels": extension.load().SOURCE_DIGEST})
    return frozenset(form for form in FORMS if str(form) in names)


def _parse_plans(record: dict[str, Any], target: Gpu) -> dict[int, Plan]:
    if not (saved := record.get("triton_tiles")):
        return {}
    _require(record, {"triton_kernels": _triton_digest()})
    plans = {}
    try:
        for dim, by_kernel in saved.items():
            plans[int(dim)] = Plan(**{name: Tiles(*row) for name, row in by_kernel.items()})
    except (AttributeError, TypeError):
        raise ValueError("it has no tile plans under 'triton_tiles'") from None
    for dim, plan in plans.items():
        for found, default in zip(plan, tiles.plan_for(target.arch, 2, dim), strict=True):
            if found not in (default, *tiles.alternatives(default)):
                raise ValueError(f"it has the tiles {tuple(found)}, which `tune` does not try")
    return plans


def _require(record: dict[str, Any], fields: dict[str, Any]) -> None:
    for field, expected in fields.items():
        if record.get(field) != expected:
            raise ValueError(f"it has {field} {record.get(field)!r}, and this needs {expected!r}")
