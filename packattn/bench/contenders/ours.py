"""packattn, with a named backend."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from packattn.api import attention
from packattn.backends import BACKENDS
from packattn.bench.case import Case
from packattn.bench.contenders.base import CrossAttention, Unavailable, require_gpu
from packattn.layout import Layout


class Packattn(CrossAttention):
    takes = ("documents", "trees")

    def __init__(self, case: Case, backend: str, deterministic: bool = True) -> None:
        super().__init__(case)
        if backend != "torch":
            require_gpu(case)  # the interpreter and the emulator have no speed to measure
        if backend not in BACKENDS:
            raise Unavailable(f"this installation has no {backend!r} backend")
        if case.has_trees and "tree" not in BACKENDS[backend].SUPPORTS:
            raise Unavailable("it takes no trees")
        if reason := BACKENDS[backend].why_unusable(case.device):
            raise Unavailable(reason)
        self.backend, self.deterministic = backend, deterministic

    def set_up(self, key_lengths: Sequence[int] | None = None) -> tuple[Layout, Layout | None]:
        keys = None if key_lengths is None else self.case.with_documents(key_lengths).layout()
        return self.case.layout(), keys

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, shared: tuple[Layout, Layout | None]
    ) -> Tensor:
        queries, keys = shared
        out: Tensor = attention(
            q, k, v, queries, cu_seqlens_k=keys, causal=self.case.causal,
            deterministic=self.deterministic, backend=self.backend,
        )  # fmt: skip
        return out
