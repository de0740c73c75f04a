"""What a chat template leaves out of a chat. Templates do so without a word."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from packattn.packing.text.messages import PROBE, REASONING, Chat
from packattn.packing.text.turns import Render

# Each is counted, under the key that the pack report has for it.
WARNINGS = {
    "unrendered_tool_calls": "the chat template leaves out {:,} tool calls",
    "unrendered_tools": "the chat template leaves out the tools of {:,} chats",
    "unrendered_messages": "the chat template leaves out or garbles the content of {:,} messages, "
    "for their role, a tool call beside it, or its being a list",
    "unrendered_reasoning": "the chat template leaves out the reasoning of {:,} chats' last turns",
    "turns_with_no_end": "the chat template puts no end token in {:,} turns of the assistant's, so "
    "a model will not learn to stop. Give a template with {{% generation %}} markers",
    "chats_with_no_answer": "{:,} chats have no turn whose role is assistant, and so no target",
    "turns_of_weight_0": "{:,} turns have a weight of 0, which is not read: they are targets "
    "like the others",
    "texts_that_hold_chats": "{:,} texts look like chats in JSON, and are tokenised as they stand. "
    "To apply the chat template, put each whole chat in a column named messages",
}


def describe(counts: Mapping[str, int]) -> list[str]:
    return [text.format(counts[key]) for key, text in WARNINGS.items() if counts.get(key)]


def count_omissions(chat: Chat, has_tools: bool, render: Render, counts: Counter[str]) -> None:
    """Renders the chat with a part changed, to see if the text changes. A plain chat is spared."""
    counts["turns_of_weight_0"] += sum(
        x["role"] == "assistant" and x.get("weight") == 0 for x in chat
    )
    calls = sum(len(message.get("tool_calls", ())) for message in chat)
    unusual = {index for index, message in enumerate(chat) if _is_unusual(message, index)}
    reasoning = {key: PROBE for key in REASONING if chat[-1].get(key)}
    text = render(chat) if calls or has_tools else ""
    # A template that raises at a change has read the part that was changed.
    if calls:
        with contextlib.suppress(ValueError):
            renamed = render([_with_calls_renamed(message) for message in chat])
            counts["unrendered_tool_calls"] += calls * (renamed == text)
    if has_tools:
        with contextlib.suppress(ValueError):
            counts["unrendered_tools"] += render(chat, tools=None) == text
    if reasoning:
        with contextlib.suppress(ValueError):
            counts["unrendered_reasoning"] += PROBE not in render(
                [*chat[:-1], chat[-1] | reasoning]
            )
    if unusual:
        with contextlib.suppress(ValueError):
            text = render([_probed(x, i) if i in unusual else x for i, x in enumerate(chat)])
            probes = (f"{index}{PROBE}{index}" for index in unusual)
            # Some templates print a list of parts as Python would.
            counts["unrendered_messages"] += sum(
                x not in text or f"'{x}'}}" in text for x in probes
            )


def _is_unusual(message: dict[str, Any], index: int) -> bool:
    usual = ("user", "assistant", "system") if index == 0 else ("user", "assistant")
    content = message.get("content")
    is_plain = message["role"] in usual and isinstance(content, str) and "tool_calls" not in message
    return bool(content) and not is_plain


def _probed(message: dict[str, Any], index: int) -> dict[str, Any]:
    probe = f"{index}{PROBE}{index}"
    is_text = isinstance(message["content"], str)
    return message | {"content": probe if is_text else [{"type": "text", "text": probe}]}


def _with_calls_renamed(message: dict[str, Any]) -> dict[str, Any]:
    def renamed(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": renamed(call["function"])}
        return call | {"name": PROBE}

    calls = [renamed(call) for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
