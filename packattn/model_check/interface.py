"""What a model takes and returns, whether it is from transformers or plain, as nanoGPT is."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from packattn.layout import Layout
from packattn.model_check.batch import LocatedBatch
from packattn.model_check.examples import Columns

SHIFTED_TARGETS = ("targets", "target", "y", "shift_labels")
TARGETS = ("labels", *SHIFTED_TARGETS)
_POSITIONS = ("position_ids", "positions", "pos", "pos_ids", "input_pos")
_BOUNDARIES = re.compile("^(layout|cu_seq_?lens|seq_idx|segment_ids|document_ids)")
_VARIADIC = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}


class ModelInterface:
    """Reads the signature of `forward`, through any wrappers.

    Attributes:
        inputs: The names of its parameters, and of those that its keywords are passed on to.
        required: Those with no default, but for the token ids.
        ids_name: The parameter for the token ids.
        targets_name: The parameter for labels or shifted targets, if it has one.
        is_plain: Whether it cannot take a batch in transformers' form.
        takes_boundaries: Whether it names an argument that says where the documents are.
        special_ids: The ids that its config names, such as the placeholder for an image.
    """

    def __init__(self, model: nn.Module) -> None:
        self.embedding = _embedding(model)
        self.vocabulary, self.device = self.embedding.num_embeddings, self.embedding.weight.device
        own, *inner = _signatures(model, self.embedding)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in own.values())
        self._named = [name for name, p in own.items() if p.kind not in _VARIADIC]
        self.inputs = {*self._named, *(name for parameters in inner for name in parameters)}
        required = [name for name in self._named if own[name].default is inspect.Parameter.empty]
        by_keyword = "input_ids" in own or (self._takes_any and not required)
        self.ids_name = "input_ids" if by_keyword or not self._named else self._named[0]
        self.required = set(required) - {self.ids_name}
        self.targets_name = next((name for name in TARGETS if name in self.inputs), None)

        self.config: Any = getattr(model, "config", None)
        self.is_transformers = hasattr(self.config, "_attn_implementation")
        takes_positions = self._takes_any or "position_ids" in own
        self.is_plain = not (self.is_transformers or (by_keyword and takes_positions))
        self.takes_boundaries = any(map(_BOUNDARIES.search, self._named))
        settings = getattr(self.config, "__dict__", {}).items()
        named = (x for name, x in settings if re.search("token_(id|index)$", name))
        self.special_ids = torch.tensor([x for x in named if isinstance(x, int)]).long()

    def accepts(self, name: str) -> bool:
        return name in self._named or (self._takes_any and not self.is_plain)

    def arguments(self, batch: LocatedBatch, given: Columns) -> tuple[tuple[Any, ...], Columns]:
        """The batch's columns but its targets, and what is `given`, as the model names them."""
        columns = {name: x for name, x in batch.columns.items() if name not in TARGETS}
        for name in set(_POSITIONS).intersection(self._named) - columns.keys():
            if "position_ids" in columns:
                columns[name] = columns["position_ids"]
            elif name in self.required:
                columns[name] = batch.layout().position_ids()
        if "layout" in self.required:
            columns.setdefault("layout", batch.layout())
        ids = columns.pop("input_ids").to(self.device)
        keywords = {name: x for name, x in columns.items() if self.accepts(name)} | given
        if missing := self.required - keywords.keys():
            raise ValueError(
                f"verify has no {' or '.join(sorted(missing))} to give the model. Pass it as a "
                "keyword, or pass a collate that returns it"
            )
        for name, x in keywords.items():
            keywords[name] = x.to(self.device) if isinstance(x, (Tensor, Layout)) else x
        return (
            ((), keywords | {"input_ids": ids})
            if self.ids_name == "input_ids"
            else ((ids,), keywords)
        )


class CallSpy(TorchFunctionMode):
    """Sees what a signature does not say about a plain model."""

    calls_sdpa = False  # with no mask, so that it can know nothing of documents
    ignore_index: int | None = None  # of its cross entropy: nanoGPT's is -1

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            self.calls_sdpa |= (args[3] if args[3:] else kwargs.get("attn_mask")) is None
        elif func in (F.cross_entropy, F.nll_loss) and self.ignore_index is None:
            self.ignore_index = kwargs.get("ignore_index")
        return func(*args, **kwargs)


def tensors(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """The floating-point tensors in a nest of tuples, lists and mappings, each with its keys."""
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield path, value
    elif isinstance(value, (Mapping, tuple, list)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors(part, (*path, key))
    elif not path and (hasattr(value, "logits") or hasattr(value, "__dataclass_fields__")):
        yield from tensors(
            {"logits": getattr(value, "logits", None)} | getattr(value, "__dict__", {})
        )


def is_causal(model: nn.Module) -> bool:
    flags = [vars(module)["is_causal"] for module in model.modules() if "is_causal" in vars(module)]
    if getattr(getattr(model, "config", None), "is_causal", True) is False:
        return False
    return any(flags) if flags else bool(getattr(model, "can_generate", lambda: True)())


def _embedding(model: nn.Module) -> Any:
    found = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Embedding)]
    found.sort(key=lambda each: bool(re.search("pos|wpe", each[0].rpartition(".")[2])))
    embedding = found[0][1] if found else None
    with contextlib.suppress(AttributeError, NotImplementedError):
        embedding = model.get_input_embeddings()  # type: ignore[operator]
    if embedding is None:
        raise ValueError("verify needs a model that embeds token ids, and found no nn.Embedding")
    return embedding


def _signatures(model: nn.Module, embedding: nn.Module) -> list[Mapping[str, inspect.Parameter]]:
    """From the model towards its embedding, for as long as keywords are passed on."""
    path = next((name for name, m in model.named_modules() if m is embedding), "").split(".")
    found: list[Mapping[str, inspect.Parameter]] = []
    for depth in range(len(path)):
        parameters = inspect.signature(
            model.get_submodule(".".join(path[:depth])).forward
        ).parameters
        kinds = {p.kind for p in parameters.values()}
        if kinds != _VARIADIC:  # that is a wrapper, such as `torch.compile`'s
            found.append(parameters)
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            break
    return found or [parameters]
