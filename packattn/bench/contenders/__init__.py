"""Everything that the benchmark can time, by name. Those that are not packattn's are peers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender
from packattn.bench.contenders.flex import Flex
from packattn.bench.contenders.ours import Packattn
from packattn.bench.contenders.sdpa import DenseMask, Loop, Padded
from packattn.bench.contenders.varlen import Cudnn, FlashAttention, TorchVarlen

CONTENDERS: dict[str, Callable[[Case], Contender]] = {
    "packattn-cuda": partial(Packattn, backend="cuda"),
    "packattn-cuda-nondet": partial(Packattn, backend="cuda", deterministic=False),
    "packattn-triton": partial(Packattn, backend="triton"),
    "packattn-torch": partial(Packattn, backend="torch"),
    "flash-attn-2": partial(FlashAttention, generation=2),
    "flash-attn-3": partial(FlashAttention, generation=3),
    "flash-attn-4": partial(FlashAttention, generation=4),
    "torch-varlen": TorchVarlen,
    "cudnn": Cudnn,
    "flex": Flex,
    "flex-autotuned": partial(Flex, mode="max-autotune-no-cudagraphs"),
    "sdpa-padded": Padded,
    "sdpa-mask": DenseMask,
    "sdpa-loop": Loop,
}
SLOW_TO_COMPILE = ("flex-autotuned",)
COMPILE_AT_RUN_TIME = ("packattn-triton", "flash-attn-4", "cudnn", "flex", "flex-autotuned")


def is_ours(name: str) -> bool:
    return name.startswith("packattn-")


def backend_of(name: str) -> str | None:
    return name.split("-")[1] if is_ours(name) else None
