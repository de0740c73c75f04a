"""A backbone's outputs, back in the padded shape. Padding holds a filler."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packattn.hf.auto import obstacles
from packattn.hf.auto.state import State
from packattn.hf.refusals import refuse

_NOT_PER_TOKEN = frozenset({"pooler_output", "rope_deltas"})


def outputs(model: Any, state: State, output: Any, spread: Tensor, tokens: int) -> Any:
    """Changes `output`, a `ModelOutput`, in place. `spread` is the fold's."""
    done: dict[int, Tensor] = {}  # the last of `hidden_states` is `last_hidden_state`

    def restore(name: str, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return type(value)(restore(name, item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if id(value) not in done:
            done[id(value)] = _tensor(model, state, name, value, spread, tokens)
        return done[id(value)]

    packed = dict(output)
    for name, value in packed.items():
        if name not in _NOT_PER_TOKEN:
            output[name] = restore(name, value)
    if "pooler_output" in packed:
        output["pooler_output"] = _pool(model, output["last_hidden_state"])
    return output


def _tensor(model: Any, state: State, name: str, x: Tensor, spread: Tensor, tokens: int) -> Tensor:
    spread = spread.to(x.device)
    if x.ndim == 2 and len(x) == tokens and name != "last_hidden_state":  # as router logits are
        return _gather(model, state, x, spread.flatten())
    if x.ndim > 2 and x.shape[:2] == (1, tokens):
        return _gather(model, state, x.squeeze(0), spread)
    if x.ndim > 3 and x.shape[1:3] == (1, tokens):  # Gemma 3n stacks several streams
        return _gather(model, state, x.squeeze(1).transpose(0, 1), spread).movedim(2, 0)
    raise refuse(model, f"auto_pack cannot put its output {name!r} back in the padded shape")


def _gather(model: Any, state: State, x: Tensor, spread: Tensor) -> Tensor:
    """`embedding`'s backward sums a shared token's gradients in a fixed order, on a GPU too."""
    watched = x.requires_grad or (model.training and torch.is_grad_enabled())  # if frozen too
    with torch.inference_mode(False):  # so that head_hooks.py can tell views of the result
        filler = _filler(x, watched)
        if watched:
            filler.register_hook(functools.partial(_watch_padding, type(model).__name__, state))
        gathered = F.embedding(spread, torch.cat([x.flatten(1), filler]))
    return gathered if x.ndim == 2 else gathered.unflatten(-1, x.shape[1:])


def _filler(x: Tensor, watched: bool) -> Tensor:
    """One token's worth. It is not zero, which a head could not normalise. And a student's differs
    from its teacher's, so that a loss that compares their padding has a gradient there.
    """
    phases = torch.arange(int(watched), int(watched) + x.shape[1:].numel(), device=x.device)
    return (phases.cos() / 16).to(x.dtype)[None].requires_grad_(watched)


def _watch_padding(name: str, state: State, gradient: Tensor | None) -> None:
    """A head or a loss of the user's may read anything. Its gradient shows if it read padding."""
    if gradient is None:
        return
    read = (gradient.abs() > 0).any()  # not NaN, which an overflow leaves under a mask too
    if read.device.type == "cpu":
        note_padding_read(name, state, bool(read))
    else:
        before = state.read_padding
        state.read_padding = read if before is None else read | before.to(read.device)


def note_padding_read(name: str, state: State, read: bool) -> None:
    state.read_padding = None
    if read:
        state.obstacle = obstacles.READS_PADDING
        state.warn_once(
            f"The loss reads {name}'s outputs at padding, which auto_pack does not compute, so "
            "that step differed from a padded one. auto_pack leaves its later batches padded. Mask "
            "the padding in the loss, and call auto_pack again"
        )


def _pool(model: Any, hidden: Tensor) -> Tensor:
    """The pooler has run inside the backbone, on the packed row. This runs it on the real rows."""
    pooled: Tensor | None = None
    if hasattr(model, "pooler_activation"):  # ALBERT
        pooled = model.pooler_activation(model.pooler(hidden[:, 0]))
    elif type(getattr(model, "pooler", None)).__name__.endswith("Pooler"):
        pooled = model.pooler(hidden)
    if pooled is None:
        raise refuse(model, "auto_pack cannot compute its pooler_output for each row")
    return pooled
