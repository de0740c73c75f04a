"""Everything that the benchmark can time, by name. Those that are not packattn's are peers.

A name with a suffix, such as `flash-attn-3-gathered`, runs that kernel on another form of a tree.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from packattn.bench.case import Case
from packattn.bench.contenders.base import Contender, CrossAttention
from packattn.bench.contenders.flex import Flex
from packattn.bench.contenders.gathered import Gathered, GatheredFp32
from packattn.bench.contenders.ours import Packattn
from packattn.bench.contenders.repeated import Repeated
from packattn.bench.contenders.sdpa import DenseMask, Loop, Padded
from packattn.bench.contenders.varlen import Cudnn, FlashAttention, TorchVarlen

# These take more keys than queries, under a causal mask that ends at the last key.
_CROSS_ATTENTION: dict[str, Callable[[Case], CrossAttention]] = {
    "packattn-triton": partial(Packattn, backend="triton"),
    "packattn-torch": partial(Packattn, backend="torch"),
    "flash-attn-2": partial(FlashAttention, generation=2),
    "flash-attn-3": partial(FlashAttention, generation=3),
    "flash-attn-4": partial(FlashAttention, generation=4),
    "torch-varlen": TorchVarlen,
}
KERNELS: dict[str, Callable[[Case], Contender]] = {
    "packattn-cuda": partial(Packattn, backend="cuda"),
    "packattn-cuda-nondet": partial(Packattn, backend="cuda", deterministic=False),
    **_CROSS_ATTENTION,
    "cudnn": Cudnn,
    "flex": Flex,
    "flex-autotuned": partial(Flex, mode="max-autotune-no-cudagraphs"),
    "sdpa-padded": Padded,
    "sdpa-mask": DenseMask,
    "sdpa-loop": Loop,
}
_MASKED = ("flex", "flex-autotuned", "sdpa-mask")  # a mask says what a tree is, with no copies
_UNMASKED = {name: make for name, make in KERNELS.items() if name not in _MASKED}
FORMS = ("repeated", "gathered")


def _wrapped(
    suffix: str, wrapper: Callable[..., Contender], kernels: Mapping[str, object]
) -> dict[str, Callable[[Case], Contender]]:
    return {f"{name}-{suffix}": partial(wrapper, make=make) for name, make in kernels.items()}


CONTENDERS = {
    **KERNELS,
    **_wrapped("repeated", Repeated, _UNMASKED),
    **_wrapped("gathered", Gathered, _CROSS_ATTENTION),
    **_wrapped("gathered-fp32", GatheredFp32, _CROSS_ATTENTION),
}


def form_of(name: str) -> str | None:
    return next((part for part in name.split("-") if part in FORMS), None)


def kernel_of(name: str) -> str:
    """The name without its suffix."""
    return name.partition(f"-{form}")[0] if (form := form_of(name)) else name


SLOW_TO_COMPILE = ("flex-autotuned",)
COMPILE_AT_RUN_TIME = tuple(
    name
    for name in CONTENDERS
    if kernel_of(name) in ("packattn-triton", "flash-attn-4", "cudnn", "flex", "flex-autotuned")
)


def suited_to(cases: Sequence[Case]) -> list[str]:
    """The default contenders: those for plain documents, those for trees, or both."""

    def suits(name: str, case: Case) -> bool:
        if not case.has_trees:
            return name in KERNELS
        return name not in KERNELS or name in _MASKED or is_ours(name)

    return [name for name in CONTENDERS if any(suits(name, case) for case in cases)]


def is_ours(name: str) -> bool:
    return name.startswith("packattn-")


def backend_of(name: str) -> str | None:
    return name.split("-")[1] if is_ours(name) else None
