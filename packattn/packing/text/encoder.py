"""A document's token ids and targets, as TRL's `SFTTrainer` prepares them."""

from __future__ import annotations

import bisect
import inspect
import json
import re
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from packattn.packing.examples import IGNORE
from packattn.packing.pieces import MAX_LENGTH, check_choice
from packattn.packing.text.forms import Form, RawDocument
from packattn.packing.text.messages import Chat, is_chat
from packattn.packing.text.omissions import count_omissions
from packattn.packing.text.turns import TurnFinder, common_prefix

TrainOn: TypeAlias = Literal["auto", "assistant"]

_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# Without `verbose`, a document over `model_max_length` logs a warning.
_OPTIONS = {"verbose": False, "return_attention_mask": False}


class Encoded(NamedTuple):
    ids: NDArray[np.int64]
    labels: NDArray[np.int64]
    is_chat: bool


class Encoder:
    """Plain text gets an end token, and a chat the template. A prompt is no target.

    Args:
        train_on: With "assistant", neither is anything in a chat but the assistant's turns.
        now: The time that a template with a date in it sees, however long the run.

    Attributes:
        counts: What `omissions.WARNINGS` is to warn of.
    """

    def __init__(
        self, tokenizer: Any, train_on: TrainOn = "auto", now: datetime | None = None
    ) -> None:
        check_choice(train_on, "train_on", get_args(TrainOn))
        self.tokenizer, self.train_on, self.counts = tokenizer, train_on, Counter[str]()
        self._now = now or datetime.now()
        self._turns: TurnFinder | None = None
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = parameters.keys() - {"tools", "documents"}

    def __call__(self, row: Mapping[str, Any], form: Form, where: str) -> Encoded:
        try:
            document = form.read(row, has_template=bool(self.tokenizer.chat_template))
            _check_size(document)
            value, is_text = row[form.completion], isinstance(document.completion, str)
            is_verbatim = is_text or document.completion[0]["content"] == value
            self.counts["texts_that_hold_chats"] += is_verbatim and is_chat(value)
            ids, targets = self._text(document) if is_text else self._chat(document)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{where}: {_bad_character(row) or error}") from None
        array = np.array(ids, dtype=np.int64)
        return Encoded(array, np.where(targets, array, IGNORE), not is_text)

    def _text(self, document: RawDocument) -> tuple[list[int], NDArray[np.bool_]]:
        def encode(text: str) -> list[int]:
            start = self.tokenizer.bos_token
            has_start = bool(start) and text.startswith(start)
            return list(self.tokenizer.encode(text, add_special_tokens=not has_start, **_OPTIONS))

        prompt, text, _ = document
        if prompt is None and self.train_on == "assistant":
            raise ValueError("this is plain text, which has no assistant to train on")
        ids, end = encode((prompt or "") + text), self.tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids.append(end)
        return ids, _after([] if prompt is None else encode(prompt), ids)

    def _chat(self, document: RawDocument) -> tuple[list[int], NDArray[np.bool_]]:
        prompt, completion, arguments = document
        if not self.tokenizer.chat_template:
            raise ValueError("this is a chat, and the tokenizer has no chat template. Give it one")
        if reserved := sorted(self._reserved & arguments.keys()):
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(reserved)}")
        chat, apply = (prompt or []) + completion, partial(self._apply, **arguments)
        render = partial(apply, tokenize=False)
        count_omissions(chat, bool(arguments.get("tools")), render, self.counts)
        if self.train_on == "assistant":
            self.counts["chats_with_no_answer"] += all(x["role"] != "assistant" for x in completion)
        template = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
        if self.train_on == "assistant" and not _MARKER.search(template):
            return self._by_turns(prompt or [], chat, render)
        marked = self.train_on == "assistant"
        encoded = apply(chat, return_assistant_tokens_mask=marked)
        ids = encoded["input_ids"]
        targets = _after(
            apply(prompt, add_generation_prompt=True)["input_ids"] if prompt else [], ids
        )
        return ids, targets & np.array(encoded["assistant_masks"], bool) if marked else targets

    def _by_turns(
        self, prompt: Chat, chat: Chat, render: Any
    ) -> tuple[list[int], NDArray[np.bool_]]:
        if not getattr(self.tokenizer, "is_fast", False):
            raise ValueError("finding the assistant's turns needs a tokenizer that gives offsets")
        self._turns = self._turns or TurnFinder(
            self.tokenizer, partial(self._apply, tokenize=False)
        )
        text, spans = self._turns(chat, render)
        spans = spans[sum(message["role"] == "assistant" for message in prompt) :]
        self.counts["turns_with_no_end"] += len(spans) * (not self._turns.ends_turns)
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, **_OPTIONS
        )
        offsets = encoded["offset_mapping"]
        targets = np.zeros(len(offsets), bool)
        for start, stop in spans:  # a token that is partly inside is a target
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            targets[first : bisect.bisect_left(offsets, stop, key=itemgetter(0))] = True
        return encoded["input_ids"], targets

    def _apply(self, chat: Chat, /, **arguments: Any) -> Any:
        template = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
        try:
            return self.tokenizer.apply_chat_template(
                chat,
                chat_template=_at_time(template, self._now),
                return_dict=True,
                tokenizer_kwargs=_OPTIONS,
                **arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            # A tool call has no content. Some templates need that so, and others need a string.
            if all(message.get("content") is not None for message in chat):
                raise ValueError(f"the chat template failed: {error}") from None
        return self._apply([x | {"content": x.get("content") or ""} for x in chat], **arguments)


@lru_cache(maxsize=8)
def _at_time(template: str, now: datetime) -> str:
    return _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2]), ensure_ascii=False), template)


def _after(prompt: list[int], ids: list[int]) -> NDArray[np.bool_]:
    """A token may span the join. It holds part of the completion, so it is a target."""
    return np.arange(len(ids)) >= common_prefix(prompt, ids)


def _check_size(document: RawDocument) -> None:
    parts = [part for part in document[:2] if part]
    if not isinstance(document.completion, str):
        parts = [message.get("content") for chat in parts for message in chat]
    if (size := sum(len(part) for part in parts if isinstance(part, str))) > MAX_LENGTH:
        raise ValueError(f"a document of {size:,} characters is over the limit of {MAX_LENGTH:,}")


def _bad_character(row: Mapping[str, Any]) -> str | None:
    """JSON can hold half of a surrogate pair, for which tokenizers give a misleading error."""
    for name, value in row.items():
        text = json.dumps(value, ensure_ascii=False, default=str)
        if found := re.search("[\ud800-\udfff]", text):
            return f"{name} holds a lone surrogate, {found[0]!a}, which is not a character"
    return None
