"""Tokenises `PackedTrainer`'s raw rows as they are read, so only their lengths are kept."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from packattn.packing.examples import LOSS_MASKS
from packattn.packing.text import forms, omissions
from packattn.packing.text.encoder import Encoder, TrainOn

COLUMNS = forms.COLUMNS | forms.MEDIA_COLUMNS


class TextReader:
    def __init__(
        self,
        processing_class: Any,
        train_on: TrainOn,
        ignored: frozenset[str],
        now: datetime | None = None,
    ) -> None:
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        is_tokenizer = hasattr(tokenizer, "apply_chat_template")
        self._encoder = Encoder(tokenizer, train_on, now) if is_tokenizer else None
        self._for_assistant, self._ignored = train_on == "assistant", ignored
        self._warned: set[str] = set()
        self._counting = False

    def tokenised(self, row: Any, name: str) -> Any:
        """The row with ids and labels for its text. One that has ids is returned as it is."""
        row = {"text": row} if isinstance(row, str) else row
        if not isinstance(row, Mapping) or row.get("input_ids") is not None:
            targets = ("labels", *LOSS_MASKS) if isinstance(row, Mapping) else ()
            if self._for_assistant and all(row.get(key) is None for key in targets):
                raise ValueError(
                    f"train_on='assistant' cannot find the assistant in {name}, which is already "
                    "tokenised. Give its messages, or its assistant_masks or labels"
                )
            return row
        given = {key: x for key, x in row.items() if x is not None and key not in self._ignored}
        advice = "; leave one out with ignore_columns"
        form = forms.choose_form(
            given, prefers_chats=self._for_assistant, where=name, advice=advice
        )
        if form is None:
            return row  # `Example` names the fault
        if self._encoder is None:
            raise ValueError(f"{name} has no input_ids. To tokenise it, pass processing_class")
        forms.refuse_media(given, name)
        if "labels" in given:
            raise ValueError(f"{name} has labels but no input_ids; pass ignore_columns=['labels']")
        ids, labels, is_chat = self._encoder(given, form, name)
        self._warn("so far, ")
        others = {key: given[key] for key in given.keys() - form.columns(is_chat)}
        if "labels" in self._ignored:  # that means the row's own
            return others | {"input_ids": ids, "assistant_masks": labels == ids}
        return others | {"input_ids": ids, "labels": labels}

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Around a pass over a whole data set, so that each warning gives its total."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False
        self._warn("")

    def _warn(self, prefix: str) -> None:
        counts = +self._encoder.counts if self._encoder and not self._counting else Counter()
        for text in omissions.describe({key: counts[key] for key in counts.keys() - self._warned}):
            warnings.warn(prefix + text, stacklevel=2)
        self._warned |= counts.keys()
