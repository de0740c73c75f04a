"""A chat as people store it, in the shape that chat templates take."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Chat: TypeAlias = list[dict[str, Any]]

PROBE = "Zq7probe7qZ"  # stands in for a message's content, to see what a template does with it

_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


def is_chat(value: Any) -> bool:
    """Whether it is meant as one, whole or not. CSV, and often Parquet, hold a chat as JSON."""
    return bool(_STARTS_A_CHAT.match(value)) if isinstance(value, str) else True


def from_json(value: Any, name: str) -> Any:
    """Parses a string. An empty cell is None."""
    if not isinstance(value, str):
        return value.tolist() if isinstance(value, np.ndarray) else value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is not valid JSON ({error}); write it with json.dumps. Got {value[:60]!r}"
        ) from None


def read_chat(value: Any, name: str) -> Chat:
    messages = from_json(value, name)
    if not isinstance(messages, (list, tuple)) or not messages:
        raise ValueError(f"{name} must be text, or a list of messages; got {str(value)[:60]!r}")
    return [_message(entry, f"message {index} of {name}") for index, entry in enumerate(messages)]


def _message(entry: Any, name: str) -> dict[str, Any]:
    if isinstance(entry, str) and entry.startswith("{"):
        entry = from_json(entry, name)
    if not isinstance(entry, Mapping) or not isinstance(
        entry.get("role") or entry.get("from"), str
    ):
        raise ValueError(f"{name} needs role and content, or from and value: {str(entry)[:60]!r}")
    # A table gives each message the keys of all, and templates test `'tool_calls' in message`.
    message = {key: x for key, x in entry.items() if x is not None or key == "content"}
    if "role" not in message:
        role = message.pop("from").strip().lower()
        content = message.pop("value", message.get("content"))
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
        if role == "function_call":
            calls = from_json(content, name)
            functions = calls if isinstance(calls, list) else [calls]
            calls = [{"type": "function", "function": function} for function in functions]
            message |= {"role": "assistant", "content": "", "tool_calls": calls}
    if calls := from_json(message.pop("tool_calls", None), f"tool_calls in {name}"):
        calls = [from_json(x, name) for x in (calls if isinstance(calls, list) else [calls])]
        if not all(isinstance(call, dict) for call in calls):
            raise ValueError(f"tool_calls in {name} must be objects, got {str(calls)[:60]!r}")
        message["tool_calls"] = calls
    elif message.get("content") is None and message.keys() <= {"role", "content"}:
        raise ValueError(f"{name} has no content")
    return message
