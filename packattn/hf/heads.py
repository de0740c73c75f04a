"""What a model does after its layers. Only a result for each token is right in a packed row.

transformers' own heads are known by their kind. A head with a `forward` of the user's is judged by
the shapes that it returns.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from packattn.hf import outputs
from packattn.hf.batch import BatchDocuments, parameter_names
from packattn.hf.refusals import NotATensor, refuse
from packattn.packing.examples import IGNORE

_BACKBONE = re.compile(r"((?<!Head)(?<!Heads)Model|^BertGenerationEncoder)$")
_NEXT_TOKEN = re.compile(
    r"(ForCausalLM|LMHeadModel|ForConditionalGeneration|^BertGenerationDecoder)$"
)
_SAME_TOKEN = re.compile(r"(ForMaskedLM|ForTokenClassification|^ElectraForPreTraining)$")
# Custom code names its heads as transformers does. A span's loss over a row has no telltale shape.
_NAMED_FOR_ROWS = re.compile(
    r"For(SequenceClassification|MultipleChoice|QuestionAnswering|NextSentencePrediction)"
    r"|DoubleHeads"
)
_POOLS_LAST_COLUMN = frozenset({"siglip_text_model", "siglip2_text_model"})
_POOL = "take a value for each document from last_hidden_state, with packattn.packing.pool"


@dataclass(eq=False)
class PackedPoolerOutput(NotATensor):
    """In place of `pooler_output`. Most callers never read it, so only reading it is refused."""

    model_name: str
    reason = f"pooler_output is one result for a row, which holds several documents. So {_POOL}"


@dataclass(eq=False)
class PaddingPoolerOutput(NotATensor):
    model_name: str
    reason = (
        "pooler_output is that of a row's last column, which attention_mask marks as padding, so "
        "it is not computed. Give no attention_mask, as in this model's training"
    )


def is_for_rows(model: Any) -> bool:
    """Whether this is a head of transformers' that is not known to go token by token."""
    if has_own_forward(model):
        return bool(_NAMED_FOR_ROWS.search(type(model).__name__))
    return not _is_per_token(model)


def is_backbone(model: Any) -> bool:
    """Whether it returns hidden states. Custom code names its backbones as transformers does."""
    if not has_own_forward(model):
        return _stock_head(model) is None
    holds_models = any(isinstance(x, PreTrainedModel) for x in model.modules() if x is not model)
    return bool(_BACKBONE.search(type(model).__name__)) and not holds_models


def overrides_stock_forward(model: Any) -> bool:
    return has_own_forward(model) and _stock_class(model) is not None


def inherits_row_head(model: Any) -> bool:
    """Whether a user's `forward` could call one of transformers' that `is_for_rows`."""
    return has_own_forward(model) and _stock_head(model) is not None and not _is_per_token(model)


def may_read_mask(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether its loss may go by `attention_mask`, as ELECTRA's does, and not by the labels."""
    if arguments.get("labels") is None or "attention_mask" not in parameter_names(model.__class__):
        return False
    return bool(_SAME_TOKEN.search(_stock_head(model) or ""))


def check_rows(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    """For a head that `is_for_rows`. It finds a document by its first column, or by the pad id."""
    if documents.several_in_a_row(*shape):
        raise refuse(
            model,
            "its head is not one that gives a result for each token, and a row holds several "
            f"documents. Use a head that is, or call the base model and {_POOL}",
        )
    real, ids = documents.real_tokens(*shape), arguments.get("input_ids")
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    recognised = real if ids is None or pad is None else real | (ids.to(real.device) == pad)
    mask = arguments.get("attention_mask")
    if not documents.packed and mask is not None and (mask != 0).to(real.device).equal(real):
        return  # an ordinary padded batch, which the head reads as under any attention
    if not (real[:, 0].all() and recognised.all()):
        raise refuse(
            model,
            "its head gives one result for a row, so each row must start with its document and be "
            f"padded with config.pad_token_id, here {pad}. Or call the base model and {_POOL}",
        )


def choice_tokens(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> dict[str, Tensor]:
    """By default GPT-2's choice head reads a row's last column, which may be padding."""
    takes_them = "mc_token_ids" in parameter_names(model.__class__) and not has_own_forward(model)
    if not takes_them or arguments.get("mc_token_ids") is not None:
        return {}
    return {"mc_token_ids": documents.real_tokens(*shape).cumsum(1).argmax(1)}


def check_packed(
    model: Any, arguments: Mapping[str, Any], documents: BatchDocuments, shape: tuple[int, int]
) -> None:
    name = type(model).__name__
    if has_own_forward(model) and not _is_per_token(model):
        warnings.warn(
            f"packattn does not know the head of {name}. In a packed row it must treat each token "
            "by itself, or pool with packattn.packing.pool. packattn.verify(model) checks that",
            stacklevel=2,
        )
    keep = arguments.get("logits_to_keep")
    if isinstance(keep, int) and 0 < keep < shape[1] and documents.several_in_a_row(*shape):
        warnings.warn(
            f"logits_to_keep={keep} keeps the end of each row, not of each document. Give it a "
            "tensor of the columns to keep",
            stacklevel=2,
        )
    if arguments.get("labels") is None:
        return
    if documents.is_tree:
        raise refuse(
            model,
            "its loss has each token predict the next, which is wrong for a tree. "
            "Take the loss from the logits, with layout.target_indices()",
        )
    if documents.is_split and shifts_labels(model, arguments):
        raise refuse(
            model,
            "its loss shifts labels inside this rank's part, which loses a target at each cut. "
            "Give shift_labels too, as packattn.parallel.split_batch does",
        )


def labels_as_if_alone(
    model: Any,
    arguments: Mapping[str, Any],
    documents: BatchDocuments,
    shape: tuple[int, int],
    *,
    replaceable: bool = True,
) -> dict[str, Tensor]:
    """A loss that shifts ignores a lone document's first label. Packed, a neighbour predicts it."""
    labels = arguments.get("labels")
    if not (isinstance(labels, Tensor) and labels.shape == shape):
        return {}
    if not shifts_labels(model, arguments):
        return {}
    first = documents.position_ids(*shape).to(labels.device) == 0  # padding too
    known_loss = _module_of(model.loss_function).startswith(("transformers.", "packattn."))
    if replaceable and known_loss and not has_own_forward(model):
        return {"labels": labels.masked_fill(first, arguments.get("ignore_index", IGNORE))}
    if (first & (labels != IGNORE))[:, 1:].any():  # a user's loss may take them already shifted
        warnings.warn(
            f"labels are not {IGNORE} at each document's first token. If {type(model).__name__}'s "
            "loss shifts them, the document before learns to predict that token",
            stacklevel=2,
        )
    return {}


def check_output(
    model: Any,
    output: Any,
    documents: BatchDocuments,
    shape: tuple[int, int],
    *,
    has_loss: bool,
    keeps_some_logits: bool,
) -> Any:
    """The output of a packed call, less anything that has one entry for a row."""
    own = has_own_forward(model)
    if not own and _stock_head(model) is not None:
        return output
    found = outputs.tensors(output)
    has_no_head = _stock_head(model) is None and _is_per_token(model)
    keys = ("pooler_output", 1) if has_no_head else ("pooler_output",)  # 1 in a tuple
    pooled = [key for key in keys if key in found and found[key].shape[:-1] == shape[:1]]
    exempt = {*pooled, *(key for key in found if "loss" in str(key) or (has_loss and key == 0))}
    rest = {key: x for key, x in found.items() if key not in exempt and x.ndim}
    others = [key for key, x in rest.items() if _is_per_row(x, shape, keeps_some_logits)]
    if not (pooled or others) or not documents.several_in_a_row(*shape):
        return output
    if own:  # it may have pooled each document
        number = documents.number(*shape)
        others = [key for key in others if number not in (shape[0], found[key].shape[:2].numel())]
    for key in others:
        problem = f"output {key!r} has one entry for a row, and a row holds several documents"
        if not (own and found[key].numel() == 1 and len(others) < len(rest)):
            raise refuse(model, f"its {problem}. In its head, {_POOL}")
        warnings.warn(
            f"{type(model).__name__}'s {problem}. If it is a mean over the batch, make it a scalar",
            stacklevel=2,
        )
    return outputs.replace(output, dict.fromkeys(pooled, PackedPoolerOutput(type(model).__name__)))


def pools_padding(model: Any, documents: BatchDocuments, shape: tuple[int, int]) -> bool:
    """SigLIP pools a row's last column, even where that is padding."""
    if model.config.model_type not in _POOLS_LAST_COLUMN or has_own_forward(model):
        return False
    return not documents.real_tokens(*shape)[:, -1].all()


def hide_pooled_padding(
    model: Any, output: Any, documents: BatchDocuments, shape: tuple[int, int]
) -> Any:
    if not pools_padding(model, documents, shape):
        return output
    keys = outputs.tensors(output).keys() & {"pooler_output", 1}
    return outputs.replace(output, dict.fromkeys(keys, PaddingPoolerOutput(type(model).__name__)))


def reads_only_tokens(model: Any) -> bool:
    """Whether this is one of transformers' own heads, which reads no `pooler_output`."""
    return not has_own_forward(model) and _stock_head(model) is not None and _is_per_token(model)


def _is_per_row(value: Tensor, shape: tuple[int, int], keeps_some_logits: bool) -> bool:
    rows, length = shape
    if value.ndim > 2:
        per_token = value.shape[1] > 1 or length in value.shape[1:-1] or keeps_some_logits
    else:
        per_token = value.shape[1:] in ((length,), (length - 1,))
    return value.shape[:1] == (rows,) and not per_token


def shifts_labels(model: Any, arguments: Mapping[str, Any]) -> bool:
    names = (kind.__name__ for kind in type(model).__mro__)
    return arguments.get("shift_labels") is None and any(map(_NEXT_TOKEN.search, names))


def _is_per_token(model: Any) -> bool:
    """Whether it is, or inherits from, a backbone or a per-token head of transformers' own."""
    if (head := _stock_head(model)) is None:
        return _stock_class(model) is not None
    return bool(_NEXT_TOKEN.search(head) or _SAME_TOKEN.search(head))


def _stock_head(model: Any) -> str | None:
    """The name of `_stock_class`, unless that is a backbone."""
    kind = _stock_class(model)
    return None if kind is None or _BACKBONE.search(kind.__name__) else kind.__name__


def _stock_class(model: Any) -> type | None:
    """The nearest of its classes that is a whole model of transformers' own."""
    kinds: list[Any] = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel)]
    whole = (kind for kind in kinds if kind.forward is not PreTrainedModel.forward)
    return next(filter(_is_stock, whole), None)


def has_own_forward(model: Any) -> bool:
    return not _is_stock(next(kind for kind in type(model).__mro__ if "forward" in vars(kind)))


def _is_stock(code: Any) -> bool:
    return _module_of(code).startswith("transformers.")


def _module_of(code: Any) -> str:
    return str(getattr(code, "__module__", ""))
