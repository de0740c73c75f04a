"""`verify`: whether a model keeps packed documents apart, whatever its attention is."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Relative errors that rounding alone can cause between batches of different shapes.
_TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 1e-3, torch.float64: 1e-5}
# Batches of one shape round alike, except in an MoE, so they get this share of the tolerance.
_SAME_SHAPE = 0.01

Collate = Callable[[list[dict[str, list[int]]]], Mapping[str, Any]]


@dataclass(frozen=True)
class Finding:
    """One comparison. `module` is the first whose output went wrong, if any did."""

    name: str
    error: float
    tolerance: float
    module: str | None = None

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class ModelCheckReport:
    """What `verify` found. `ok` is the verdict, and `print` explains it."""

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    @property
    def module(self) -> str | None:
        """The name of the first module that leaks, or else of the first that differs."""
        return next((finding.module for finding in self.findings if not finding.ok), None)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        meanings = {
            "neighbour": ("other documents change nothing", "other documents leak in"),
            "future": ("later tokens change nothing", "later tokens leak in"),
            "alone": (
                "each document matches itself alone",
                "documents differ from themselves alone",
            ),
        }
        return "\n".join(
            f"{'ok' if each.ok else 'FAILED':<8}{meanings[each.name][not each.ok]}"
            + (f", first in {each.module}" if each.module else "")
            + f" (relative error {each.error:.1e}, tolerance {each.tolerance:.0e})"
            for each in self.findings
        )


def verify(
    model: nn.Module,
    *,
    collate: Collate | None = None,
    lengths: Sequence[int] = (13, 29, 17),
    causal: bool | None = None,
    **arguments: Any,
) -> ModelCheckReport:
    """Run random documents packed, and see whether anything crosses between them.

    It changes each document's neighbours, changes its later tokens, and compares it with itself
    alone. The model's weights, gradients, mode and hooks, and torch's generator, are left as found.

    Args:
        model: Takes `input_ids` and the rest of a batch by keyword. It returns a tensor with an
            entry for each token, or something whose `logits` or first entry is one.
        collate: Your collator, from a list of `{"input_ids": [...]}` to a batch. The default gives
            one row with `position_ids`, as transformers' flattening collator does.
        lengths: Of the documents. Give longer ones to reach past a sliding window.
        causal: Whether later tokens must be hidden. The default is to ask the model.
        arguments: Passed to the model with each packed batch, such as `use_cache=False`.
    """
    if len(lengths) < 2 or min(lengths) < 2:
        raise ValueError(f"lengths must hold at least 2 documents of 2 tokens, got {lengths}")
    probe = _ModelProbe(model, collate or _flatten, arguments)
    documents, others = probe.draw(lengths)

    pairs: dict[str, list[tuple[_WatchedBatch, _WatchedBatch]]] = {
        "neighbour": [],
        "future": [],
        "alone": [],
    }
    for index, ids in enumerate(documents):
        packed, half = _WatchedBatch(documents, index, len(ids)), len(ids) // 2
        among_others = [*others[:index], ids, *others[index + 1 :]]
        altered = [*documents[:index], ids[:half] + others[index][half:], *documents[index + 1 :]]
        pairs["neighbour"].append((packed, _WatchedBatch(among_others, index, len(ids))))
        pairs["future"].append(
            (_WatchedBatch(documents, index, half), _WatchedBatch(altered, index, half))
        )
        pairs["alone"].append((packed, _WatchedBatch([ids], 0, len(ids))))
    if not (_is_causal(model) if causal is None else causal):
        del pairs["future"]

    rounding = _tolerance(model, probe.device)
    is_moe = any("expert" in name.lower() for name, _ in model.named_modules())
    findings = []
    with _evaluating(model, probe.device):
        for name, compared in pairs.items():
            tolerance = rounding * (1 if name == "alone" or is_moe else _SAME_SHAPE)
            errors = [_error(probe.output(a), probe.output(b)) for a, b in compared]
            error, module = max(errors), None
            if error > tolerance:
                module = probe.first_to_differ(*compared[errors.index(error)], tolerance)
            findings.append(Finding(name, error, tolerance, module))
    return ModelCheckReport(tuple(findings))


class _WatchedBatch(NamedTuple):
    """A batch of `documents`. Only the first `tokens` of `documents[target]` are compared."""

    documents: list[list[int]]
    target: int
    tokens: int


class _ModelProbe:
    def __init__(self, model: nn.Module, collate: Collate, arguments: dict[str, Any]) -> None:
        self._model, self._collate, self._arguments = model, collate, arguments
        embedding = next((m for m in model.modules() if isinstance(m, nn.Embedding)), None)
        with contextlib.suppress(AttributeError, NotImplementedError):
            embedding = model.get_input_embeddings()  # type: ignore[operator]
        if embedding is None:
            raise ValueError(
                "verify needs a model that embeds token ids, and found no nn.Embedding"
            )
        self._vocabulary, self.device = embedding.num_embeddings, embedding.weight.device

    def draw(self, lengths: Sequence[int]) -> list[list[list[int]]]:
        """Two sets of documents that differ at every token.

        They avoid the lowest and highest ids, where vocabularies keep their special tokens.
        """
        generator = torch.Generator().manual_seed(0)
        low, count = self._vocabulary // 8, max(self._vocabulary // 4, 1)
        ids = torch.randint(count, (2, sum(lengths)), generator=generator, device="cpu") + low
        ids[1] += count
        return [[part.tolist() for part in row.split(list(lengths))] for row in ids]

    def output(self, watched: _WatchedBatch) -> Tensor:
        batch, watch = self._prepare(watched)
        result = self._model(**batch)
        found = watch(_first_tensor(getattr(result, "logits", result)))
        if found is None:
            raise ValueError("verify needs an output for each token; give it the base model")
        return found

    def first_to_differ(self, a: _WatchedBatch, b: _WatchedBatch, tolerance: float) -> str | None:
        """The first module to turn inputs that agree into outputs that do not."""
        first, second = self._trace(a), self._trace(b)

        def differs(x: Tensor | None, y: Tensor | None) -> bool:
            if x is None or y is None or x.shape != y.shape:
                return False
            return _error(x, y) > tolerance

        wrong = [
            name for name in first if name in second and differs(first[name][1], second[name][1])
        ]
        origins = (name for name in wrong if not differs(first[name][0], second[name][0]))
        return next(origins, wrong[0] if wrong else None)

    def _trace(self, watched: _WatchedBatch) -> dict[str, tuple[Tensor | None, Tensor | None]]:
        """The watched input and output of each module, in the order that they finish."""
        batch, watch = self._prepare(watched)
        names = {
            module: name or type(module).__name__ for name, module in self._model.named_modules()
        }
        inputs: dict[nn.Module, Tensor | None] = {}
        trace: dict[str, tuple[Tensor | None, Tensor | None]] = {}

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            inputs[module] = watch(_first_tensor((args, kwargs)))

        def after(module: nn.Module, _: Any, output: Any) -> None:
            trace.setdefault(names[module], (inputs[module], watch(_first_tensor(output))))

        with contextlib.ExitStack() as hooks:
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
            self._model(**batch)
        return trace

    def _prepare(
        self, watched: _WatchedBatch
    ) -> tuple[dict[str, Any], Callable[[Any], Tensor | None]]:
        """The batch, and a function that picks the watched tokens out of any tensor."""
        ids = watched.documents[watched.target]
        if len(watched.documents) > 1:
            batch = {**self._collate([{"input_ids": list(each)} for each in watched.documents])}
            batch.update(self._arguments)
            batch.pop("labels", None)
        else:  # alone, the model numbers the positions itself, if it can
            batch = {"input_ids": torch.tensor([ids], device="cpu")}
            try:
                inspect.signature(self._model.forward).bind(**batch)
            except TypeError:
                batch = {**self._collate([{"input_ids": list(ids)}]), **self._arguments}
                batch.pop("labels", None)
        grid = torch.atleast_2d(batch["input_ids"]).cpu()
        places = (grid.unfold(1, len(ids), 1) == grid.new_tensor(ids)).all(-1).nonzero().tolist()
        if len(places) != 1:
            raise ValueError("collate must put each document whole in one row of input_ids, once")
        (rows, length), (row, start) = grid.shape, places[0]

        def watch(x: Any) -> Tensor | None:
            if x is None or not x.ndim:
                return None
            if x.shape[:2] != grid.shape:
                if len(x) == rows * length:
                    x = x.unflatten(0, (rows, length))
                elif len(x) == rows and x.shape[1:].count(length) == 1:
                    x = x.movedim(x.shape[1:].index(length) + 1, 1)
                else:
                    return None
            picked: Tensor = x[row, start : start + watched.tokens]
            return picked.to("cpu", copy=True)

        moved = {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in batch.items()}
        return moved, watch


def _flatten(examples: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    documents = [torch.tensor(example["input_ids"], device="cpu") for example in examples]
    positions = [torch.arange(len(ids), device="cpu") for ids in documents]
    return {"input_ids": torch.cat(documents)[None], "position_ids": torch.cat(positions)[None]}


def _first_tensor(value: Any) -> Tensor | None:
    """The first floating-point tensor in a nest of tuples, lists and mappings."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else None
    parts = value.values() if isinstance(value, Mapping) else value
    if not isinstance(value, (Mapping, tuple, list)):
        return None
    return next((x for x in map(_first_tensor, parts) if x is not None), None)


def _error(a: Tensor, b: Tensor) -> float:
    """Relative to the spread of `b`, since an offset common to all logits means nothing."""
    masked = (a == -math.inf) & (b == -math.inf)
    a, b = a[~masked].double(), b[~masked].double()
    error = float((a - b).norm() / (b - b.mean()).norm().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


def _is_causal(model: nn.Module) -> bool:
    flags = [vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)]
    if getattr(getattr(model, "config", None), "is_causal", True) is False:
        return False
    return any(flags) if flags else bool(getattr(model, "can_generate", lambda: True)())


def _tolerance(model: nn.Module, device: torch.device) -> float:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)  # TF32 has as many bits
    return max(_TOLERANCES.get(dtype, _TOLERANCES[torch.bfloat16]) for dtype in dtypes)


@contextlib.contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:  # not `eval()`, which some adapters take as a cue to merge weights
            module.training = False
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
