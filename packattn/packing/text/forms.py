"""Which columns make a document: messages, ShareGPT, Alpaca, a prompt and a completion, or text."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from packattn.packing.text.messages import Chat, from_json, is_chat, read_chat, read_objects

_SYSTEM = ("system", "system_prompt")
_TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
_ALPACA_INPUTS = ("input", "context")
_ALPACA_OUTPUTS = ("output", "response")

FIRST_COLUMNS = ("text", "messages", "prompt", "conversations", "instruction")  # each names a form
COLUMNS = frozenset(
    {*FIRST_COLUMNS, *_SYSTEM, *_TEMPLATE_COLUMNS, *_ALPACA_INPUTS, *_ALPACA_OUTPUTS}
    | {"completion", "history"}
)
MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio", "audios"})


class RawDocument(NamedTuple):
    """Its two parts are both text, or both chats."""

    prompt: Any  # no target. None if there is none
    completion: Any
    arguments: dict[str, Any]  # for the chat template


class Form(NamedTuple):
    """The columns of a document.

    Attributes:
        completion: Holds the completion, or with no `prompt` the whole document.
        prompt: Those that are not empty are joined by a blank line.
        as_turns: Whether text is the user's turn and the assistant's, if there is a chat template.
        extras: The columns that go with those: a system message, earlier turns, tools.
    """

    completion: str
    prompt: tuple[str, ...] = ()
    as_turns: bool = False
    extras: tuple[str, ...] = _TEMPLATE_COLUMNS

    def columns(self, chats: bool) -> set[str]:
        """Those that are read, if the documents are chats and if they are text."""
        extras = (x for x in self.extras if chats or x not in _TEMPLATE_COLUMNS)
        return {self.completion, *self.prompt, *extras}

    def read(self, row: Mapping[str, Any], has_template: bool) -> RawDocument:
        if missing := [x for x in (*self.prompt[:1], self.completion) if row.get(x) is None]:
            raise ValueError(f"{missing[0]} is missing")
        value = row[self.completion]
        if len(self.prompt) == 1 and is_chat(row[self.prompt[0]]):
            if not (is_chat(value) or self.as_turns):
                raise ValueError("a prompt needs a completion of the same form")
            value = value if is_chat(value) else [{"role": "assistant", "content": str(value)}]
            prompt = read_chat(row[self.prompt[0]], self.prompt[0])
            return self._chat(row, prompt, read_chat(value, self.completion))
        if self.prompt:
            return self._from_text(row, has_template)
        if isinstance(value, str) and (self.completion == "text" or not _holds_chat(self, value)):
            return RawDocument(None, value, {})
        return self._chat(row, None, read_chat(value, self.completion))

    def _from_text(self, row: Mapping[str, Any], has_template: bool) -> RawDocument:
        *parts, completion = (_text(row, name) for name in (*self.prompt, self.completion))
        if not self.as_turns:
            return RawDocument(parts[0], completion, {})
        turns = [*self._history(row), "\n\n".join(x for x in parts if x.strip()), completion]
        if not has_template:
            prompt = "".join(f"{x}\n\n" for x in (self._system(row), *turns[:-1]) if x)
            return RawDocument(prompt, completion, {})
        roles = ("user", "assistant")
        chat = [{"role": roles[index % 2], "content": x} for index, x in enumerate(turns)]
        return self._chat(row, chat[:-1], chat[-1:])

    def _chat(self, row: Mapping[str, Any], prompt: Chat | None, completion: Chat) -> RawDocument:
        first = completion if prompt is None else prompt
        if (system := self._system(row)) and first[0]["role"] != "system":
            first.insert(0, {"role": "system", "content": system})
        elif system and system != first[0].get("content"):
            raise ValueError("the chat has one system message, and its column has another")
        arguments = from_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(arguments, Mapping):
            raise ValueError(f"chat_template_kwargs must be an object, got {str(arguments)[:60]!r}")
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if tools := read_objects(row.get("tools"), "tools"):  # Llama would announce an empty list
            arguments = {"tools": tools} | arguments
        return RawDocument(prompt, completion, arguments)

    def _system(self, row: Mapping[str, Any]) -> str:
        return "\n\n".join(filter(None, (_text(row, x) for x in _SYSTEM if x in self.extras)))

    def _history(self, row: Mapping[str, Any]) -> list[str]:
        pairs = from_json(row.get("history"), "history") if "history" in self.extras else None
        for pair in pairs if isinstance(pairs, list) else filter(None, [pairs]):
            if not isinstance(pair, (list, tuple)) or [*map(type, pair)] != [str, str]:
                raise ValueError(f"history must hold pairs of texts, got {str(pair)[:60]!r}")
        return [text for pair in pairs or () for text in pair]


def choose_form(
    names: Collection[str],
    column: str | None = None,
    prompt: Sequence[str] = (),
    completion: str | None = None,
    prefers_chats: bool = False,
    *,
    where: str,
    advice: str = "",
) -> Form | None:
    """The form that these columns have, or None. The other arguments are the user's choice.

    Data sets often hold a rendered `text` too. It comes before ShareGPT and Alpaca, as in TRL,
    unless a chat is preferred. If several forms fit, the error starts with `where` and ends with
    `advice`.
    """
    with_system = (*_TEMPLATE_COLUMNS, *_SYSTEM)
    if completion is not None:
        chosen = {*prompt, completion}
        extras = tuple(name for name in with_system if name not in chosen)
        return Form(completion, tuple(prompt), True, extras) if chosen <= {*names} else None
    first = ("messages",) if prefers_chats else ("text", "messages")
    forms = {name: Form(name) for name in first if name in names}
    if "prompt" in names and "completion" in names:
        forms["prompt"] = Form("completion", ("prompt",))
    if len(forms) > 1 and column is None:
        raise ValueError(f"{where}: {' and '.join(forms)} could each be the document{advice}")
    if "conversations" in names:
        forms["conversations"] = Form("conversations", extras=with_system)
    if "instruction" in names and (outputs := [x for x in _ALPACA_OUTPUTS if x in names]):
        parts = ("instruction", *_ALPACA_INPUTS)
        forms["instruction"] = Form(outputs[0], parts, True, (*with_system, "history"))
    if "text" in names:
        forms.setdefault("text", Form("text"))
    if column is None:
        return next(iter(forms.values()), None)
    return forms.get(column, Form(column) if column in names and column != "prompt" else None)


def refuse_media(row: Mapping[str, Any], where: str) -> None:
    given = (name for name in MEDIA_COLUMNS if row.get(name) is not None)
    if media := sorted(x for x in given if not isinstance(row[x], (list, str)) or row[x]):
        raise ValueError(
            f"{where}: a tokenizer would drop {', '.join(media)}. Give the examples as the model's "
            "processor returns them, with input_ids"
        )


def _holds_chat(form: Form, value: str) -> bool:
    if form.completion in ("messages", "conversations"):
        return "".join(value[:40].split()).startswith(("[{", "[]", '["{', '{"', '"['))
    return is_chat(value)


def _text(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name)
    if isinstance(value, (int, float)) and not isinstance(value, bool):  # as CSV would give it
        return "" if value != value else str(value)  # a data frame's empty cell is NaN
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{name} must be text, as the rest of the row is; got {str(value)[:60]!r}")
    return value or ""
