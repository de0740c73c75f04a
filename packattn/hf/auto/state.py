"""What `auto_pack` keeps on a model."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

STATE = "_packattn_state"  # on a backbone


@dataclass
class AutoPackStats:
    """Tokens, summed over the backbones' calls. Generation and packed batches are not counted.

    Attributes:
        given: Rows times columns, padding included.
        real: Those that the attention mask marks.
        computed: Those that went through the layers.
        projected: Those that went through the vocabulary projection of a stock head.
        left_padded: The number of calls that were not packed, by reason.
    """

    given: int = 0
    real: int = 0
    computed: int = 0
    projected: int = 0
    left_padded: Counter[str] = field(default_factory=Counter, init=False)


@dataclass(eq=False)
class State:
    """Of one backbone. The backbones of one handle share `stats`."""

    share_prefixes: bool | Literal["auto"]
    mask_span_padding: bool
    stats: AutoPackStats
    obstacle: str | None  # a reason to leave every batch padded
    own_attention: list[tuple[Any, str | None]]  # each config that was switched, and from what
    # Whether a gradient has reached the padding. The next call reads it, along with its batch.
    read_padding: Tensor | None = None
    said: set[str] = field(default_factory=set)

    @property
    def was_on_packattn(self) -> bool:
        return not self.own_attention

    def warn_once(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(message, stacklevel=2)


def state_of(model: Any) -> State | None:
    state: State | None = vars(model).get(STATE)
    return state
