"""packattn, with a named backend."""

from __future__ import annotations

from torch import Tensor

from packattn.api import attention
from packattn.backends import BACKENDS
from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender, Unavailable, require_gpu
from packattn.layout import Layout


class Packattn(Contender):
    def __init__(self, case: Case, backend: str, deterministic: bool = True) -> None:
        super().__init__(case)
        if backend != "torch":
            require_gpu(case)  # the interpreter and the emulator have no speed to measure
        if backend not in BACKENDS:
            raise Unavailable(f"this installation has no {backend!r} backend")
        if reason := BACKENDS[backend].why_unusable(case.device):
            raise Unavailable(reason)
        self.backend, self.deterministic = backend, deterministic

    def set_up(self) -> Layout:
        return Layout.from_lengths(self.case.lengths).to(self.case.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, shared: Layout) -> Tensor:
        out: Tensor = attention(
            q, k, v, shared, causal=self.case.causal, deterministic=self.deterministic,
            backend=self.backend,
        )  # fmt: skip
        return out
