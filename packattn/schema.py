"""The schemas of the `torch.library` ops, generated from the fields of `Call`.

`torch.export` stores an op's arguments by name. So that saved programs keep loading, an argument
keeps its first name, and one that is added has a default.
"""

from __future__ import annotations

from typing import get_type_hints

from torch import Tensor

from packattn.backends.call import OPTIONS, Call

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    int: "SymInt",
    bool: "bool",
    str: "str",
}
_TYPES = {name: _SCHEMA_TYPES[hint] for name, hint in get_type_hints(Call).items()}
_STORED_NAMES = {
    "cu_seqlens_q": "q_offsets",
    "seqused_q": "q_used",
    "cu_seqlens_k": "kv_offsets",
    "seqused_k": "kv_used",
}


def _argument(name: str) -> str:
    is_added = Call._fields.index(name) > Call._fields.index("backend")
    default = f"={OPTIONS[name]!r}" if is_added else ""
    return f"{_TYPES[name]} {_STORED_NAMES.get(name, name)}{default}"


_CALL = ", ".join(map(_argument, Call._fields))

TENSOR_FIELDS = tuple(name for name, kind in _TYPES.items() if kind.startswith("Tensor"))
FORWARD = f"({_CALL}) -> (Tensor, Tensor)"
BACKWARD = f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_CALL}) -> Tensor[]"
OWN_OFFSETS = (
    "(Tensor offsets, Tensor? used, Device device, SymInt tokens, SymInt row_length, str name)"
    " -> Tensor"
)
