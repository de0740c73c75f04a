"""A chat as people store it, in the shape that chat templates take."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Chat: TypeAlias = list[dict[str, Any]]

PROBE = "Zq7probe7qZ"  # stands in for a message's content, to see what a template does with it

REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys that templates read it from

_STARTS_A_LIST = re.compile(r"\s*\[\s*\{")
_KEYS_OF_A_MESSAGE = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_USUAL_KEYS = ("role", "content", "from", "value")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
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
    if not isinstance(value, str):
        return not isinstance(value, (int, float))
    if not _STARTS_A_LIST.match(value):
        return False
    try:
        keys = {key.lower() for key in json.loads(value)[0]}
    except (ValueError, RecursionError):
        found = re.findall(r"""["'](\w+)["']\s*:""", value)
        keys = set(found) if _KEYS_OF_A_MESSAGE.match(value) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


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
    return [
        _message(entry, f"message {index} of {name}", is_sharegpt=name == "conversations")
        for index, entry in enumerate(messages)
    ]


def _message(entry: Any, name: str, is_sharegpt: bool) -> dict[str, Any]:
    if isinstance(entry, str) and entry.startswith("{"):
        entry = from_json(entry, name)
    # A table gives each message the keys of all, and templates test `'tool_calls' in message`.
    given = entry.items() if isinstance(entry, Mapping) else ()
    message = {_usual(key, _USUAL_KEYS): x for key, x in given if x is not None}
    is_sharegpt |= "role" not in message
    role = message.pop("role" if "role" in message else "from", None)
    if not isinstance(role, str):
        raise ValueError(f"{name} needs role and content, or from and value: {str(entry)[:60]!r}")
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None)
    if is_sharegpt and role == "function_call":
        role, content, calls = "assistant", "", _as_calls(content, name)
    elif not calls and "function_call" in message:  # OpenAI's older form
        calls = _as_calls(message["function_call"], name)
    role = _SHAREGPT_ROLES.get(role.strip().lower(), role) if is_sharegpt else role
    if calls := read_objects(calls, f"tool_calls in {name}"):
        message["tool_calls"] = calls
    elif content is None and message.keys().isdisjoint(REASONING):
        raise ValueError(f"{name} has no content: {str(entry)[:60]!r}")
    return {"role": _usual(role, _USUAL_ROLES), "content": content} | message


def _usual(word: str, words: tuple[str, ...]) -> str:
    return plain if (plain := word.strip().lower()) in words else word


def _as_calls(functions: Any, name: str) -> list[dict[str, Any]]:
    return [
        {"type": "function", "function": function} for function in read_objects(functions, name)
    ]


def read_objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = from_json(value, name) or []
    objects = [from_json(x, name) for x in (value if isinstance(value, list) else [value])]
    if not all(isinstance(x, dict) for x in objects):
        raise ValueError(f"{name} must hold objects, got {str(value)[:60]!r}")
    return objects
