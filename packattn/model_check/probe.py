"""Runs the model on one batch, keeps a little of the result, and undoes the rest."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from packattn import sdpa
from packattn.model_check import state
from packattn.model_check.batch import LocatedBatch, thin
from packattn.model_check.examples import Columns
from packattn.model_check.interface import SHIFTED_TARGETS, CallSpy, ModelInterface, tensors
from packattn.model_check.report import NotTested
from packattn.model_check.tolerances import FLOAT32, tolerances_of

_MOST_FEATURES = 2048
_MOST_EAGER_TOKENS = 1024  # eager attention keeps [heads, length, length] for each layer
_SKETCH_WIDTH = 8


@dataclass
class ModelResult:
    # By name, a tensor for each document. The first output is the main one.
    outputs: dict[str, list[Tensor]] = field(default_factory=dict)
    pooled: set[str] = field(default_factory=set)  # outputs with no axis of tokens
    skipped: list[str] = field(default_factory=list)  # outputs that documents have no share in
    losses: dict[str, Tensor] = field(default_factory=dict)
    classes: int = 0  # the width of the main output


Objective = Callable[[ModelResult], Tensor]


class ModelProbe:
    """Every run starts from the model as it was found, so none can affect the next."""

    def __init__(
        self,
        model: nn.Module,
        interface: ModelInterface,
        arguments: Columns,
        default_device: torch.device,
    ) -> None:
        self.model, self.interface, self._arguments = model, interface, arguments
        self.tolerances = tolerances_of(model, interface.device)
        self.is_moe = any("expert" in name.lower() for name, _ in model.named_modules())
        self.is_compiled = state.is_compiled(model)
        self.under_packed = self.calls_sdpa = self.uses_eager = False
        self.always_targets = interface.targets_name in interface.required
        self._devices = {parameter.device for parameter in model.parameters()}
        self._default_device = default_device
        self._state = state.ModelState(model)

    def calibrate(self, alone: LocatedBatch, packed: bool | None) -> None:
        """Learns how to call the model, from its longest document."""
        interface = self.interface
        if interface.is_transformers:
            # In 16 bits, other rounding would send tokens to other experts. Eager has no float64.
            short = alone.segment_ids.numel() <= _MOST_EAGER_TOKENS
            self.uses_eager = short and self.tolerances == FLOAT32
            try:
                self.run(alone)
            except Exception:  # custom code may have no eager attention; other errors will recur
                self.uses_eager = False
        else:
            with CallSpy() as spy:
                result = self.run(alone)
            self.calls_sdpa = spy.calls_sdpa
            if interface.targets_name in SHIFTED_TARGETS and len(result.outputs) == len(
                result.pooled
            ):
                self.always_targets = True  # without them, nanoGPT gives only the last logits
        needs_packed = interface.is_plain and self.calls_sdpa and not interface.takes_boundaries
        self.under_packed = needs_packed if packed is None else packed

    def run(
        self,
        batch: LocatedBatch,
        targets: Columns | None = None,
        *,
        training: bool = False,
        seed: int = 0,
        hooked: bool = False,
    ) -> ModelResult:
        with self._session(batch, training, seed, hooked), torch.no_grad():
            return self._call(batch, targets)

    def gradients(
        self, batch: LocatedBatch, objective: Objective, targets: Columns | None, training: bool
    ) -> dict[str, Tensor]:
        """A random projection of each parameter's gradient, which is freed as it arrives."""
        parameters = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
        if not parameters:
            raise NotTested("gradients: no parameter requires one")
        sketches = {name: torch.zeros(()) for name in parameters}

        def keep(name: str, gradient: Tensor | None) -> Tensor | None:
            if gradient is None or gradient.is_sparse:
                sketches[name] = (
                    sketches[name] if gradient is None else _sketch(gradient.to_dense())
                )
                return None
            sketches[name] = _sketch(gradient)
            return gradient.new_zeros(()).expand_as(gradient)

        with self._session(batch, training) as undo, torch.enable_grad():
            for name, parameter in parameters.items():
                undo.callback(parameter.register_hook(functools.partial(keep, name)).remove)
            value = objective(self._call(batch, targets))
            torch.autograd.grad(value, list(parameters.values()), allow_unused=True)
        return sketches

    def reaches(
        self, batch: LocatedBatch, objective: Objective, targets: Columns | None, training: bool
    ) -> Tensor:
        """bool `[rows, length]`: the tokens whose embeddings get a gradient.

        Where none flows it is exactly 0, in any dtype and whatever the rounding.
        """
        offsets: list[Tensor] = []

        def add_offset(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            if output.shape[:-1].numel() != batch.segment_ids.numel():
                return output
            offsets.append(torch.zeros_like(output, requires_grad=True))
            return output + offsets[-1]

        with self._session(batch, training, hooked=True) as undo, torch.enable_grad():
            undo.enter_context(self.interface.embedding.register_forward_hook(add_offset))
            value = objective(self._call(batch, targets))
            found = torch.autograd.grad(value, offsets, materialize_grads=True)
        reached = [(x.abs() > 0).any(-1).cpu().view(batch.segment_ids.shape) for x in found]
        return torch.stack(reached).any(0)

    @contextlib.contextmanager
    def _session(
        self, batch: LocatedBatch, training: bool, seed: int = 0, hooked: bool = False
    ) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as undo:
            undo.callback(self._state.restore)
            undo.enter_context(state.seeded(seed, self._devices))
            undo.enter_context(state.in_mode(self.model, training))
            if self.uses_eager and not batch.packed:
                undo.enter_context(state.eager_attention(self.model))
            # Compiled code skips new hooks, and would be compiled again for each reference's shape.
            if self.is_compiled and (hooked or not batch.packed):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            yield undo

    def _call(self, batch: LocatedBatch, targets: Columns | None) -> ModelResult:
        # A tensor or a layout among the arguments describes the packed batch alone.
        given = {
            name: x
            for name, x in self._arguments.items()
            if batch.packed or isinstance(x, bool) or name in self.interface.required
        }
        if targets is None and self.always_targets:
            targets = {str(self.interface.targets_name): batch.columns["input_ids"]}
        args, keywords = self.interface.arguments(batch, given | (targets or {}))
        is_packed = self.under_packed and batch.packed
        block = (
            sdpa.packed(batch.layout().to(self.interface.device))
            if is_packed
            else contextlib.nullcontext()
        )
        with state.by_default(self._default_device), block:
            output = self.model(*args, **keywords)
        return _read(output, batch)


def _read(output: Any, batch: LocatedBatch) -> ModelResult:
    result, grid = ModelResult(), batch.segment_ids.shape
    for path, x in sorted(tensors(output), key=lambda each: each[0] != ("logits",)):
        name = ".".join(map(str, path)) if any(isinstance(key, str) for key in path) else None
        if x.numel() == 1 and x.ndim < 2:
            # A tuple's entries move when a loss joins them, so each kind is numbered by itself.
            result.losses[name or f"loss {len(result.losses)}"] = x.reshape(()).double().cpu()
            continue
        count = len(result.outputs) + len(result.skipped)
        if count and len(path) > 1:  # a value for each layer
            continue
        name = name or f"output {count}"
        plainly_by_token = x.shape[:2] == grid and grid[1] not in x.shape[2:]
        if (not count or plainly_by_token) and (by_token := batch.by_token(x)) is not None:
            result.classes = result.classes or (by_token.shape[-1] if by_token.ndim > 2 else 1)
            by_token = thin(by_token, _MOST_FEATURES) if by_token.ndim > 2 else by_token
            result.outputs[name] = [by_token[at].to("cpu", copy=True) for at in batch.places]
        elif batch.is_by_document(x):
            result.classes = result.classes or (x.shape[-1] if x.ndim > 1 else 1)
            x = thin(x, _MOST_FEATURES) if x.ndim > 1 else x
            result.outputs[name] = list(x.to("cpu", copy=True))
            result.pooled.add(name)
        else:
            result.skipped.append(name)
    return result


def _sketch(gradient: Tensor) -> Tensor:
    """Linear, so that sketches add up as gradients do, and of about the same norm."""
    if gradient.ndim < 2:
        return gradient.to("cpu", torch.float64, copy=True)
    generator = torch.Generator().manual_seed(0)
    columns = torch.randn(gradient.shape[-1], _SKETCH_WIDTH, generator=generator)
    with torch.autocast(gradient.device.type, enabled=False):
        product = gradient.flatten(0, -2).float() @ columns.to(gradient.device, torch.float32)
    return product.cpu() / math.sqrt(_SKETCH_WIDTH)


def random_objective(
    result: ModelResult, index: int, seed: int, tokens: int | None = None
) -> Tensor:
    """A fixed random sum over one document's main output, or over its first `tokens`."""
    x = next(iter(result.outputs.values()))[index]
    x = (x if tokens is None else x[:tokens]).float().flatten()
    weights = torch.randn(len(x), generator=torch.Generator().manual_seed(seed))
    return (x.nan_to_num(neginf=0) * weights).sum() / math.sqrt(min(result.classes, _MOST_FEATURES))
