"""What `packattn tune` found: where `cuda` passed and beat `triton`, and Triton's best tiles.

There is one file for each GPU model, and it is only ever replaced whole, so neither readers nor
writers need a lock. The user's cache comes first, then `tuned/` beside this module, for results
that ship with the package. A file that cannot be used gives a warning, and never fails a call.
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

from packattn.backends import triton as triton_backend
from packattn.backends.call import Call
from packattn.backends.cuda import extension
from packattn.backends.gpu import Gpu
from packattn.backends.triton.tiles import TileConfig, TileSet, alternatives, default_tiles

FORMAT = "packattn-tuning"
VERSION = 1  # raise it when a field goes or changes its meaning
KEPT = Path(__file__).with_name("tuned")


class TuningKey(NamedTuple):
    """All that the choice of a backend depends on.

    Lengths are not part of it: they are on the device, and a document must get the same bits in
    every pack.
    """

    dtype: torch.dtype
    head_dim: int
    gqa: bool

    def __str__(self) -> str:
        return f"{self._dtype_name}, head dim {self.head_dim}, {'GQA' if self.gqa else 'MHA'}"

    @property
    def stored_name(self) -> str:
        """As version 1 of the file spells it."""
        heads = "grouped" if self.gqa else "equal"
        return f"{self._dtype_name}, head size {self.head_dim}, {heads} heads"

    @property
    def _dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


# The rare head dim comes last, so that it is what a short budget leaves out.
KEYS = tuple(
    TuningKey(dtype, head_dim, gqa)
    for head_dims in ((64, 128), (96,))
    for dtype in (torch.bfloat16, torch.float16)
    for head_dim in head_dims
    for gqa in (False, True)
)


class Choice(NamedTuple):
    cuda: frozenset[TuningKey] = frozenset()  # where `auto` takes `cuda`
    tiles: Mapping[int, TileSet] = {}  # by head dim, Triton tiles that beat the defaults in 16 bits


def prefers_cuda(target: Gpu, call: Call) -> bool:
    keys = load(target).cuda
    if not keys:
        return False
    heads, head_dim = call.q.shape[-2:]
    return (call.q.dtype, head_dim, heads != call.k.shape[-2]) in keys


@cache
def load(target: Gpu) -> Choice:
    """Read once per process, so that a `packattn tune` elsewhere cannot change a run halfway."""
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
    """`evidence` is stored for people to read. `load` ignores it."""
    record = {
        **_identity(target),
        "kernels": None if extension.why_missing() else extension.load().SOURCE_DIGEST,
        "cuda": [key.stored_name for key in KEYS if key in choice.cuda],
        "triton_kernels": _triton_digest() if choice.tiles else None,
        "triton_tiles": {head_dim: tiles._asdict() for head_dim, tiles in choice.tiles.items()},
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
    """The fields that a file must have to be valid for this GPU."""
    return {"format": FORMAT, "version": VERSION, "gpu": target.name, "arch": target.arch}


def _triton_digest() -> str:
    """Tuned tiles are valid only for the source and the Triton version that they passed with."""
    sources = sorted(Path(triton_backend.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{digest[:16]}-triton{importlib.import_module('triton').__version__}"


def _parse(record: object, target: Gpu) -> Choice:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    _require(record, _identity(target))
    return Choice(_parse_keys(record), _parse_tiles(record, target))


def _parse_keys(record: dict[str, Any]) -> frozenset[TuningKey]:
    names = record.get("cuda")
    if not isinstance(names, list):
        raise ValueError("it has no list under 'cuda'")
    if not names or extension.why_missing():
        return frozenset()
    _require(record, {"kernels": extension.load().SOURCE_DIGEST})
    return frozenset(key for key in KEYS if key.stored_name in names)


def _parse_tiles(record: dict[str, Any], target: Gpu) -> dict[int, TileSet]:
    if not (saved := record.get("triton_tiles")):
        return {}
    _require(record, {"triton_kernels": _triton_digest()})
    try:
        by_head_dim = {
            int(head_dim): TileSet(**{name: TileConfig(*row) for name, row in rows.items()})
            for head_dim, rows in saved.items()
        }
    except (AttributeError, TypeError):
        raise ValueError("it has no sets of tiles under 'triton_tiles'") from None
    for head_dim, tiles in by_head_dim.items():
        for tile, default in zip(tiles, default_tiles(target.arch, head_dim), strict=True):
            if tile not in (default, *alternatives(default)):
                raise ValueError(f"it has the tile {tuple(tile)}, which `tune` does not try")
    return by_head_dim


def _require(record: dict[str, Any], fields: dict[str, Any]) -> None:
    for field, expected in fields.items():
        if record.get(field) != expected:
            raise ValueError(f"it has {field} {record.get(field)!r}, and this needs {expected!r}")
