"""The peers that take `cu_seqlens` and `max_seqlen`.

Each keeps its own defaults, and so its fastest backward, which is not deterministic.
"""

from __future__ import annotations

import importlib
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.bench.case import Case
from packattn.bench.contenders.base import CrossAttention, Unavailable, require_gpu

_CUDNN_FIXED = "2.14"  # torch's version compares as a version, not as text


class VarlenMetadata(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Varlen(CrossAttention):
    def __init__(self, case: Case, oldest: int = 8) -> None:
        super().__init__(case)
        require_gpu(case, oldest)
        if case.dtype.itemsize != 2:
            raise Unavailable("it takes only bfloat16 and float16")

    def set_up(self, key_lengths: Sequence[int] | None = None) -> VarlenMetadata:
        queries, longest = self._offsets(self.case.lengths), max(self.case.lengths)
        if key_lengths is None:
            return VarlenMetadata(queries, queries, longest, longest)
        return VarlenMetadata(queries, self._offsets(key_lengths), longest, max(key_lengths))

    def _offsets(self, lengths: Sequence[int]) -> Tensor:
        offsets = [0, *itertools.accumulate(lengths)]
        return torch.tensor(offsets, dtype=torch.int32, device=self.case.device)


class FlashAttention(_Varlen):
    # For each generation: its package, where its function may be, and the oldest GPU it trains on.
    _GENERATIONS = (
        ("flash-attn", ("flash_attn",), 8),
        ("flash-attn-3", ("flash_attn_3.flash_attn_interface", "flash_attn_interface"), 8),
        ("flash-attn-4", ("flash_attn.cute",), 9),
    )

    def __init__(self, case: Case, generation: int) -> None:
        package, modules, oldest = self._GENERATIONS[generation - 2]
        super().__init__(case, oldest)
        self.function = _find("flash_attn_varlen_func", modules, package)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: VarlenMetadata) -> Tensor:
        # By keyword, because the fourth parameter of FlashAttention 4 is another one.
        result = self.function(
            q, k, v, cu_seqlens_q=shared.cu_seqlens_q, cu_seqlens_k=shared.cu_seqlens_k,
            max_seqlen_q=shared.max_seqlen_q, max_seqlen_k=shared.max_seqlen_k,
            causal=self.case.causal,
        )  # fmt: skip
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out


class TorchVarlen(_Varlen):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.function = _find("varlen_attn", ("torch.nn.attention.varlen",), "torch's varlen_attn")
        self.options: dict[str, Any] = {"window_size": (-1, 0 if case.causal else -1)}
        # Versions of torch without this option take GQA as it is.
        if "enable_gqa" in inspect.signature(self.function).parameters:
            self.options["enable_gqa"] = case.gqa

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: VarlenMetadata) -> Tensor:
        queries, keys, max_q, max_k = shared
        out: Tensor = self.function(
            q, k, v, cu_seq_q=queries, cu_seq_k=keys, max_q=max_q, max_k=max_k, **self.options
        )
        return out


class Cudnn(_Varlen):
    """cuDNN's ragged attention, by the op that torch's SDPA calls for a jagged nested tensor.

    That op's causal mask starts at the first key, so it cannot run on gathered keys.
    """

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        if torch.version.hip or not torch.backends.cudnn.is_available():
            raise Unavailable("this torch has no cuDNN")
        if torch.__version__ < _CUDNN_FIXED and max(case.lengths) > case.head_dim:
            raise Unavailable(
                f"before torch {_CUDNN_FIXED}, its backward can overrun a buffer on a document "
                "longer than the head dim (pytorch#186142)"
            )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: VarlenMetadata) -> Tensor:
        queries, keys, max_q, max_k = shared
        out: Tensor = torch.ops.aten._cudnn_attention_forward.default(
            q, k, v, attn_bias=None, cum_seq_q=queries, cum_seq_k=keys, max_q=max_q, max_k=max_k,
            compute_log_sumexp=True, is_causal=self.case.causal,
        )[0]  # fmt: skip
        return out


def _find(name: str, modules: tuple[str, ...], package: str) -> Any:
    for path in modules:
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise  # it is there, and something that it needs is not
        else:
            # With only FlashAttention 4 installed, `flash_attn` is an empty namespace.
            if hasattr(module, name):
                return getattr(module, name)
    raise Unavailable(f"{package} is not installed")
