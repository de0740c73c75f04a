"""Finds a model's mixers.

Only transformers' own classes count, since a name does not show that custom code is causal.
"""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from packattn.hf import batch

_STATE_SPACE = r"(Mamba2?|Bamba|FalconH1)Mixer|HybridMambaLayer|RecurrentBlock"
_LINEAR = r"GatedDeltaNet|(Delta|Lightning)Attention|Rwkv(SelfAttention|FeedForward)|xLSTMLayer"
_CONVOLUTION = r"ShortConv(olution)?|CCAProjection"
# Softmax attention, but with a learned bias on each score, which packattn's kernels do not take.
_BIASED_ATTENTION = r"^Inkling\w*Attention"
_MIXER = re.compile(f"({_STATE_SPACE}|{_LINEAR}|{_CONVOLUTION}|{_BIASED_ATTENTION})$")
_PADDING_MASKS = {"apply_mask_to_padding_states", "conv_mask"}


class Mixers(NamedTuple):
    """A model's mixers, by name, so that no module is kept alive."""

    kinds: dict[str, Any]  # the outermost only
    are_all: bool  # no other layer attends, so the model needs no attention and no positions

    @property
    def include_attention(self) -> bool:
        return any(re.match(_BIASED_ATTENTION, kind.__name__) for kind in self.kinds.values())


_found: weakref.WeakKeyDictionary[nn.Module, Mixers] = weakref.WeakKeyDictionary()


def mixers_of(model: Any) -> Mixers:
    """Read once for each model."""
    if (found := _found.get(model)) is None:
        kinds, attends = {}, False
        for name, module in text_modules(model):
            if is_mixer(module):
                kinds[name] = kind_of(module)
            else:
                attends |= type(module).__name__.endswith("Attention")
        found = _found[model] = Mixers(kinds, are_all=bool(kinds) and not attends)
    return found


def text_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, without the parts of mixers, or towers, which never see the pack."""
    yield name, module
    for key, child in () if is_mixer(module) else module.named_children():
        if not _is_tower(child):
            yield from text_modules(child, f"{name}.{key}".lstrip("."))


def kind_of(module: nn.Module) -> Any:
    """The class that defines its `forward`. FSDP, for one, puts a subclass in its place."""
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind))


def is_stock(module: nn.Module) -> bool:
    return bool(kind_of(module).__module__.startswith("transformers."))


def is_mixer(module: nn.Module) -> bool:
    return is_mixer_class(kind_of(module))


@functools.cache
def is_mixer_class(kind: Any) -> bool:
    return kind.__module__.startswith("transformers.") and bool(_MIXER.search(kind.__name__))


def attends_eagerly(module: nn.Module) -> bool:
    """Also Inkling's attention over each token's earlier layers, which is no mixer."""
    if "Inkling" not in type(module).__name__:  # all that `torch.compile` need trace for the others
        return False
    return bool(re.match(_BIASED_ATTENTION, kind_of(module).__name__)) and is_stock(module)


def ignores_left_padding(mixer: nn.Module) -> bool:
    """Whether padding leaves its state at zero: it masks its input, and adds no bias to that."""
    code = inspect.unwrap(kind_of(mixer).forward).__code__
    linears = {name: x for name, x in mixer.named_modules() if isinstance(x, nn.Linear)}
    has_bias = any(x.bias is not None for name, x in linears.items() if "dt_proj" not in name)
    return not has_bias and not _PADDING_MASKS.isdisjoint([*code.co_names, *code.co_varnames])


def _is_tower(module: nn.Module) -> bool:
    if getattr(module, "main_input_name", "input_ids") != "input_ids":
        return True
    if not (isinstance(module, PreTrainedModel) and is_stock(module)):
        return False
    return {"input_ids", "inputs_embeds"}.isdisjoint(batch.parameter_names(module.__class__))
